"""Least squares on the layer through which one branch writes to the stream."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from paredown.calibration import Calibration, Gram, token_weights
from paredown.family import Branch
from paredown.pruning.draft import Draft
from paredown.solvers import Surgeon, ridge_regression
from paredown.taps import Site, record
from paredown.tuning import release_memory


@dataclass(frozen=True)
class Damping:
    """Ridges, for as many tokens as there are inputs. They shrink in proportion as the tokens grow."""

    removal: float
    drift: float
    least: float  # however many tokens there are, less measures worse
    # Least squares shrinks what it cannot predict, and later blocks expect its full size. So a block may do better to
    # cancel only a share of the drift.
    share: float

    def ridge(self, kind: float, inputs: int, tokens: int) -> float:
        return max(kind * inputs / tokens, self.least)


# By whether the tower serves images, in which no rare word can lie beyond the calibration data.
DAMPING = {False: Damping(0.7, 4.0, 0.04, 0.6), True: Damping(0.1, 4.0, 0.008, 1.0)}

_PATCHES_EACH = 8  # for each neuron, at least

Run = Callable[[nn.Module, int], Tensor]  # a block and the number of a batch -> the stream after the branch


class Refit:
    """`metric` is M such that |M e|^2 weighs an error e in the stream by its effect on the predictions."""

    def __init__(self, draft: Draft, branch: Branch, streams: Calibration, metric: Tensor) -> None:
        self.draft, self.branch, self.streams, self.metric = draft, branch, streams, metric
        self.sites = [Site(name, "input") for name in (branch.output, branch.closing_norm) if name]
        # The patches of an image are much alike. So where there are plenty, only some of each image are counted.
        spare = streams.tokens // (_PATCHES_EACH * draft.part.size("mlp")) if streams.tower.tokens else 1
        self.counted = slice(None), slice(None, None, 3 if spare >= 3 and not branch.head_dim else 1)
        self.gram: Gram | None = None  # X'X, for the layer's inputs X
        self.tokens, self.damping = 0, DAMPING[streams.visual]

    def observe(self, seen: Mapping[Site, Tensor], after: Tensor, real: Tensor) -> Tensor:
        """Count one batch of X, each row weighted by its effect on the stream `after` the branch. Returns the rows."""
        active, *closing = (seen[site][self.counted] for site in self.sites)
        after, real = after[self.counted], real[self.counted]
        if self.draft.has_bias(self.branch.output):
            active = nn.functional.pad(active, (0, 1), value=1)
        weights = token_weights(after, real)
        if closing:  # the norm divides the output by this size
            weights = weights * token_weights(closing[0], real) * closing[0].shape[-1] ** 0.5
        rows = (active * weights.to(active.dtype)).flatten(0, 1)
        self.gram = self.gram or Gram(rows.shape[1], rows.device)
        self.gram.add(rows)
        self.tokens += int(real.count_nonzero())
        return rows

    def follow(self, run: Run, target: Callable[[int], Tensor], share: float, learning: Sequence[int]) -> None:
        """Cancel a `share` of the drift from the `target` stream, unless that makes the held-out batches worse."""
        streams, draft, block = self.streams, self.draft, self.draft.module()

        def drift(after: Tensor, index: int) -> Tensor:
            return (target(index) - after) * token_weights(after, streams.counted(index)).to(after.dtype)

        def error(block: nn.Module) -> float:
            errors = (drift(run(block, index), index).float() @ self.metric.T for index in streams.held_out)
            return sum(error.square().sum().item() for error in errors)

        before, cross = error(block), self.metric.new_zeros(())
        for index in learning:
            with record(block, *self.sites) as seen:
                after = run(block, index)
            # Heavily damped and used once, so the model's own precision is enough.
            part = self.observe(seen, after, streams.counted(index)).T @ drift(after, index)[self.counted].flatten(0, 1)
            cross = cross.add_(part) if cross.ndim else part.float()
        del block, seen, part
        release_memory(cross.nbytes)
        if self.branch.closing_norm:
            gain = self._gain()
            cross *= gain / (gain.square() + 0.05 * gain.square().median() + 1e-20)
        assert self.gram
        streams["gram", 0], self.gram = self.gram.matrix(), None  # on a shelf with no room, it waits on disk
        ridge = self.damping.ridge(self.damping.drift, len(cross), self.tokens)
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
        ridge = self.damping.ridge(self.damping.removal, len(gram), self.tokens)
        return Surgeon(self.draft.matrix(self.branch.output), gram, ridge, metric)

    def _gain(self) -> Tensor:
        return self.draft[f"{self.branch.closing_norm}.weight"] + self.draft.part.family.norm_offset
