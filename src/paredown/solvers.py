"""Least squares on the inputs of one linear layer. Knows nothing of models: it sees only sums of products.

For a wide layer, H is a large part of all memory. So whatever is given it works in its place, and destroys it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Decide = Callable[[int, Tensor, Tensor], Tensor]
_RUN = 128
_ROUNDS = 10  # more rounds measure no better


def ridge_regression(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    """The (outputs, inputs) weight that predicts Y from X, given H = X'X and X'Y, shrunk towards zero."""
    scale, factor = _damped_factor(gram, ridge)
    weight = cross.T / scale
    for rows in weight.split(512):
        half = torch.linalg.solve_triangular(factor.T, rows, upper=True, left=False)
        rows.copy_(torch.linalg.solve_triangular(factor, half, upper=False, left=False))
    return weight.div_(scale)


def removal_prices(weight: Tensor, gram: Tensor, ridge: float, units: int) -> Tensor:
    """What removing each of the `units` adds to the squared error after a refit, if the weakest go first.

    The inputs are the units' columns, equally many each, and last a constant, which stays. In the order in which they
    are kept, a Cholesky factor of H splits the output into what each column adds to those before it.
    """
    variance = gram.diagonal()[:-1] - gram[-1, :-1].square() / gram[-1, -1]
    order = (weight[:, :-1].square().sum(0) * variance).view(units, -1).sum(1).argsort(descending=True, stable=True)
    columns = torch.arange(len(gram), device=gram.device)
    columns = torch.cat([columns[-1:], columns[:-1].view(units, -1)[order].flatten()])
    scale, factor = _damped_factor(gram[columns][:, columns], ridge)
    added = ((weight[:, columns] * scale) @ factor).square().sum(0)[1:].view(units, -1).sum(1)
    return added[order.argsort()].cpu()


class Surgeon:
    """Optimal Brain Surgeon on whole columns: removes inputs of a linear layer, and refits those that stay.

    Removing the columns g adds tr(M W_g [(H^-1)_gg]^-1 (M W_g)') to the squared error, measured through the output
    metric M. After each removal, W and H^-1 are brought up to date.
    """

    def __init__(self, weight: Tensor, gram: Tensor, ridge: float, metric: Tensor | None = None) -> None:
        scale, factor = _damped_factor(gram, ridge)
        self.inverse = torch.cholesky_inverse(factor, out=factor).T.div_(scale).div_(scale[:, None])
        self.outputs = len(weight)
        self.both = torch.cat([weight, weight if metric is None else metric @ weight])
        self.alive = torch.ones(weight.shape[1], dtype=torch.bool, device=weight.device)

    @property
    def weight(self) -> Tensor:
        """Zero in the removed columns."""
        return self.both[: self.outputs] * self.alive

    def remove(self, columns: Tensor) -> None:
        for part in columns.to(self.alive.device).split(512):
            rows = self.inverse[part]
            spread = torch.cholesky_solve(rows, torch.linalg.cholesky(rows[:, part]))
            self.both.addmm_(self.both[:, part], spread, alpha=-1)
            self.inverse.addmm_(rows.T, spread, alpha=-1)
            self.alive[part] = False

    def costs(self, groups: Tensor) -> Tensor:
        """The cost of removing each row of `groups`, which holds the numbers of living columns."""
        measured = self.both[self.outputs :]
        if groups.shape[1] == 1:
            return (torch.linalg.vector_norm(measured, dim=0).square() / self.inverse.diagonal())[groups[:, 0]]
        factors = torch.linalg.cholesky(self.inverse[groups[:, :, None], groups[:, None, :]])
        return torch.linalg.solve_triangular(factors, measured.T[groups], upper=False).square().sum((1, 2))

    def thin(self, units: Tensor, keep: int, scores: Tensor | None = None) -> Tensor:
        """Leave `keep` units in each pool of `units`, which is (pools, units, columns). Returns their positions.

        The cheapest go, in rounds. Where `scores` (pools, units) are given, the lowest of those go instead.
        """
        units = units.to(self.alive.device)
        left = torch.arange(units.shape[1], device=units.device).expand(len(units), -1)
        pools = torch.arange(len(units), device=units.device)[:, None]
        for count in filter(None, torch.linspace(0, units.shape[1] - keep, _ROUNDS + 1).round().long().diff().tolist()):
            if scores is None:
                costs = self.costs(units[pools, left].flatten(0, 1)).view_as(left)
            else:
                costs = scores.to(units.device)[pools, left]
            ordered = left.gather(1, costs.argsort(dim=1, stable=True))
            self.remove(units[pools, ordered[:, :count]].flatten())
            left = ordered[:, count:].sort().values
        return left.cpu()


def _damped_factor(gram: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of H + ridge diag(H), taken on the correlations so that fp32 suffices for any scale."""
    energy = gram.diagonal()
    scale = (energy + 1e-6 * energy.median() + 1e-20).sqrt()  # an input may never be active
    correlation = gram.div_(scale).div_(scale[:, None]).T  # in LAPACK's order, which lets it work in place
    correlation.diagonal().fill_(1 + ridge)
    return scale, torch.linalg.cholesky(correlation, out=correlation)


def settle(weight: Tensor, gram: Tensor, ridge: float, order: Tensor, decide: Decide) -> Tensor:
    """Fix a weight's columns in this `order`, and let the later ones make up for each change (GPTQ, SparseGPT).

    `decide` is given the column's number, the present values of it and of the rest of its run of 128 as rows, and how
    little a change of each of those costs. It returns the column's final values.
    """
    scale, factor = _damped_factor(gram[order][:, order], ridge)
    inverse = torch.cholesky_inverse(factor).div_(scale).div_(scale[:, None])
    upper, columns = torch.linalg.cholesky(inverse, upper=True), weight.T[order].float()
    for start in range(0, len(order), _RUN):
        run, local = columns[start : start + _RUN], upper[start : start + _RUN, start : start + _RUN]
        errors, ease = torch.empty_like(run), local.diagonal()
        for place, column in enumerate(order[start : start + _RUN].tolist()):
            final = decide(column, run[place:], ease[place:])
            errors[place] = (run[place] - final) / ease[place]
            run[place] = final
            run[place + 1 :].addr_(local[place, place + 1 :], errors[place], alpha=-1)
        columns[start + _RUN :].addmm_(upper[start : start + _RUN, start + _RUN :].T, errors, alpha=-1)
    return columns[order.argsort()].T
