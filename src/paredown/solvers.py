"""Least squares on the inputs of one linear layer. Knows nothing of models: it sees only sums of products."""

import torch
from torch import Tensor

_ROUNDS = 10  # more rounds measure no better


def ridge_inverse(gram: Tensor, ridge: float) -> Tensor:
    """(H + ridge diag(H))^-1, computed on the correlations so that fp32 suffices for inputs of any scale."""
    scale, correlation = _damped_correlation(gram, ridge)
    return torch.cholesky_inverse(torch.linalg.cholesky(correlation)) / scale / scale[:, None]


def ridge_regression(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    """The (outputs, inputs) weight that predicts Y from X, given H = X'X and X'Y, shrunk towards zero."""
    scale, correlation = _damped_correlation(gram, ridge)
    return torch.cholesky_solve(cross / scale[:, None], torch.linalg.cholesky(correlation)).T / scale


def remove_columns(
    weight: Tensor, gram: Tensor, keep: int, ridge: float, metric: Tensor | None = None
) -> tuple[list[int], Tensor]:
    """Optimal Brain Surgeon on whole columns: the kept ones, and the refitted weight, which is zero elsewhere.

    Removing column j and refitting the others adds |M W_j|^2 / (H^-1)_jj to the squared error, measured through the
    output metric M. The cheapest go in rounds, after each of which W and H^-1 are brought up to date.
    """
    outputs, columns = weight.shape
    inverse = ridge_inverse(gram, ridge)
    both = torch.cat([weight, weight if metric is None else metric @ weight])
    alive = torch.ones(columns, dtype=torch.bool, device=weight.device)
    for count in filter(None, torch.linspace(0, columns - keep, _ROUNDS + 1).round().long().diff().tolist()):
        cost = both[outputs:].square().sum(0) / inverse.diagonal()
        gone = cost.masked_fill(~alive, torch.inf).argsort(stable=True)[:count]
        rows = inverse[gone]
        spread = torch.cholesky_solve(rows, torch.linalg.cholesky(rows[:, gone]))
        both.addmm_(both[:, gone], spread, alpha=-1)
        inverse.addmm_(rows.T, spread, alpha=-1)
        alive[gone] = False
    return alive.nonzero()[:, 0].tolist(), both[:outputs] * alive


def _damped_correlation(gram: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    energy = gram.diagonal()
    scale = (energy + 1e-6 * energy.median() + 1e-20).sqrt()  # an input may never be active
    correlation = gram / scale / scale[:, None]
    correlation.diagonal().fill_(1 + ridge)
    return scale, correlation
