"""Narrows the MLP in SigLIP's pooling head, which its config makes as wide as those of the blocks."""

import math
from functools import partial

import torch
from more_itertools import sliced
from torch import Tensor, nn

from paredown.calibration import Calibration, Gram
from paredown.plan import Plan
from paredown.pruning.refit import DAMPING
from paredown.pruning.repair import Care, Patient
from paredown.solvers import Surgeon, ridge_regression
from paredown.surgery import cut
from paredown.taps import Site, intercept, record
from paredown.tuning import positions_first

_TOGETHER = 16  # batches, so that each pass has enough rows
_WINDOWS = 24  # of each image. The head makes one row of a whole image, far too few to fit its neurons to


def cut_pool(patient: Patient, streams: Calibration, size: int, care: Care) -> tuple[Plan, dict[str, Tensor]]:
    """From the streams after the last block. Returns the MLP's tensors."""
    structure, tower = patient.part.whole, patient.part.tower
    tensors = patient.read(name for name in structure.names() if name.startswith(f"{tower.pool}.mlp."))
    names = [f"{tower.pool}.mlp.fc2.{kind}" for kind in ("weight", "bias")]
    matrix = torch.column_stack([tensors[name] for name in names]).to(patient.hardware.device, torch.float32)
    kept = matrix[:, :-1].norm(dim=0).topk(size).indices.sort().values
    if care:
        (gram, cross, rows), damping = _statistics(patient, streams, matrix), DAMPING[True]
        matrix += ridge_regression(gram.clone(), cross, damping.ridge(damping.drift, len(gram), rows))
        surgeon = Surgeon(matrix, gram, damping.ridge(damping.removal, len(gram), rows))
        (kept,) = surgeon.thin(torch.arange(len(gram) - 1).view(1, -1, 1), size)
        for name, fitted in zip(names, (surgeon.weight[:, :-1], surgeon.weight[:, -1]), strict=True):
            tensors[name] = fitted.to(tensors[name])
    plan = Plan(indices={f"{tower.scope}pool": kept.tolist()})
    return plan, cut(structure, plan, tensors)


def _statistics(patient: Patient, streams: Calibration, matrix: Tensor) -> tuple[Tensor, Tensor, int]:
    """X'X for the neurons' activity X, its product with the drift of the head's output, and the number of rows."""
    pool, site = patient.model.get_submodule(patient.part.tower.pool), Site("mlp.fc2", "input")
    gram, cross, count = Gram(matrix.shape[1], matrix.device), torch.zeros_like(matrix.T), 0
    generator = torch.Generator().manual_seed(patient.seed)

    def entering(name: str, index: int) -> Tensor:
        return intercept(pool, partial(streams.leave, patient.model, streams[name, index], index))[0][0]

    for some in sliced(streams.learning, _TOGETHER):
        original, pruned = (torch.cat([entering(name, index) for index in some]) for name in ("original", "pruned"))
        rows, drifts = [], []
        for window in _windows(original.shape[1], generator):
            wanted = pool(positions_first(original[:, window]))
            with record(pool, site) as seen:
                drifts.append(wanted - pool(positions_first(pruned[:, window])))
            rows.append(nn.functional.pad(seen[site][:, 0], (0, 1), value=1))
        gram.add(active := torch.cat(rows))
        cross += active.float().T @ torch.cat(drifts).float()
        count += len(active)
    return gram.matrix(), cross, count


def _windows(tokens: int, generator: torch.Generator) -> list[Tensor]:
    """All patches, and then those of some squares."""
    grid = torch.arange(math.isqrt(tokens) ** 2).view(math.isqrt(tokens), -1)
    windows = [torch.arange(tokens)]
    for number in range(_WINDOWS):
        side = max(1, len(grid) * (1 + number % 3) // 4)
        top, left = torch.randint(len(grid) - side + 1, (2,), generator=generator).tolist()
        windows.append(grid[top : top + side, left : left + side].flatten())
    return windows
