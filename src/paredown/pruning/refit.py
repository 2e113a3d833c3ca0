"""Least squares on the layer through which one branch writes to the stream."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from paredown.calibration import Calibration, Gram, token_weights
from paredown.family import Branch
from paredown.pruning.draft import Draft
from paredown.solvers import Surgeon, ridge_regression
from paredown.taps import Site, record
from paredown.tuning import release_memory

# Ridges, for as many tokens as there are inputs. They shrink in proportion as the tokens grow.
_RIDGE = 0.7
_DRIFT_RIDGE = 4.0
_LEAST_RIDGE = 0.04  # however many tokens there are, less measures worse

Run = Callable[[nn.Module, int], Tensor]  # a block and the number of a batch -> the stream after the branch


class Refit:
    """`metric` is M such that |M e|^2 weighs an error e in the stream by its effect on the predictions."""

    def __init__(self, draft: Draft, branch: Branch, streams: Calibration, metric: Tensor) -> None:
        self.draft, self.branch, self.streams, self.metric = draft, branch, streams, metric
        self.sites = [Site(name, "input") for name in (branch.output, branch.closing_norm) if name]
        self.gram: Gram | None = None  # X'X, for the layer's inputs X
        self.tokens = 0

    def observe(self, seen: Mapping[Site, Tensor], after: Tensor, real: Tensor) -> Tensor:
        """Count one batch of X, each row weighted by its effect on the stream `after` the branch. Returns the rows."""
        active, *closing = map(seen.__getitem__, self.sites)
        if self.draft.has_bias(self.branch.output):
            active = nn.functional.pad(active, (0, 1), value=1)
        weights = token_weights(after, real)
        if closing:  # the norm divides the output by this size
            weights = weights * token_weights(closing[0], real) * closing[0].shape[-1] ** 0.5
        rows = (active * weights.to(active.dtype)).flatten(0, 1)
        self.gram = self.gram or Gram(rows.shape[1], rows.device)
        self.gram.add(rows)
        self.tokens += int(real.sum())
        return rows

    def follow(self, run: Run, target: Callable[[int], Tensor], share: float, learning: range) -> None:
        """Cancel a `share` of the drift from the `target` stream, unless that makes the held-out batches worse."""
        streams, draft, block = self.streams, self.draft, self.draft.module()

        def drift(after: Tensor, index: int) -> Tensor:
            return (target(index) - after) * token_weights(after, streams.batches[index].real).to(after.dtype)

        def error(block: nn.Module) -> float:
            errors = (drift(run(block, index), index).float() @ self.metric.T for index in streams.held_out)
            return sum(error.square().sum().item() for error in errors)

        before, cross = error(block), self.metric.new_zeros(())
        for index in learning:
            with record(block, *self.sites) as seen:
                after = run(block, index)
            # Heavily damped and used once, so the model's own precision is enough.
            part = self.observe(seen, after, streams.batches[index].real).T @ drift(after, index).flatten(0, 1)
            cross = cross.add_(part) if cross.ndim else part.float()
        del block, seen, part
        release_memory(cross.nbytes)
        if self.branch.closing_norm:
            gain = self._gain()
            cross *= gain / (gain.square() + 0.05 * gain.square().median() + 1e-20)
        assert self.gram
        streams["gram", 0], self.gram = self.gram.matrix(), None  # on a shelf with no room, it waits on disk
        ridge = max(_DRIFT_RIDGE * len(cross) / self.tokens, _LEAST_RIDGE)
        change = ridge_regression(streams.copy("gram", 0), cross, ridge)
        del cross
        stored = dict(draft.tensors)
        draft.store_matrix(self.branch.output, change.mul_(share).add_(draft.matrix(self.branch.output)))
        if error(draft.module()) > before:
            draft.tensors = stored

    def surgeon(self) -> Surgeon:
        """For the inputs that were observed, whose statistics are then let go."""
        gram, self.gram = self.gram.matrix() if self.gram else self.streams["gram", 0], None
        self.streams.discard("gram")
        release_memory(gram.nbytes // 4)
        metric = self.metric * self._gain() if self.branch.closing_norm else self.metric
        ridge = max(_RIDGE * len(gram) / self.tokens, _LEAST_RIDGE)
        return Surgeon(self.draft.matrix(self.branch.output), gram, ridge, metric)

    def _gain(self) -> Tensor:
        return self.draft[f"{self.branch.closing_norm}.weight"] + self.draft.structure.family.norm_offset
