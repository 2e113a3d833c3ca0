"""One phase's update in mixed precision: the model computes in bf16; gradients add up, and weights move, in fp32."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paredown.training.objective import Objective, Phase
from paredown.training.placement import Placement, whole

# Gradients are widened and applied a few tensors at a time. On a CPU these stay in the cache meanwhile.
_BUCKET = {True: 2_000_000, False: 100_000_000}  # values, by whether they are on the CPU

Pass = tuple[Any, float]  # a batch, and 1; or 0 where a process only keeps in step with the others


class Updater:
    def __init__(self, phase: Phase, placement: Placement) -> None:
        self.name, self.parameters, self.peak = phase.name, phase.parameters, phase.learning_rate
        self.repeats, self.steady, self.sparse = phase.repeats, phase.steady, phase.sparse
        self.placement, self.processes = placement, placement.team.size
        self.masters = [parameter.detach() for parameter in self.parameters]
        if self.processes == 1:  # otherwise, torch makes these copies as it gathers each block
            for parameter in self.parameters:
                parameter.data = parameter.data.to(placement.device, placement.dtype)
        self.optimizer = phase.optimizer(self.masters, self.peak)

    def update(
        self, objective: Objective, passes: Sequence[Pass], counts: Mapping[str, int], share: float, clip: float
    ) -> tuple[dict[str, float], bool]:
        """This process's part of each mean loss, and whether the gradient was finite, and so was applied."""
        means, sums = Counter[str](), dict[int, Tensor]()
        mixed = len({objective.kind(batch) for batch, _ in passes}) > 1
        for number, (batch, weight) in enumerate(passes, 1):
            if self.processes > 1:
                objective.set_requires_all_reduce(number == len(passes) or mixed)  # type: ignore[operator]
            losses = {name: weight * loss / max(counts[name], 1) for name, loss in objective(batch, self.name).items()}
            values = torch.stack(list(losses.values()))
            (values.sum() * self.processes).backward()  # gradients are averaged over the processes
            if self.processes == 1 and len(passes) > 1:
                self._accumulate(sums)
            means.update(dict(zip(losses, values.tolist(), strict=True)))
        gradients = [sums.get(index, parameter.grad) for index, parameter in enumerate(self.parameters)]
        objective.zero_grad()
        sums.clear()
        norm = whole(torch.nn.utils.get_total_norm([each for each in gradients if each is not None])).float()
        if finite := bool(norm.isfinite()):
            self._apply(gradients, min(1.0, clip / (norm.item() + 1e-6)), share)
        return dict(means), finite

    def state(self) -> dict[str, Tensor]:
        """The very tensors that a checkpoint holds. After loading into them, call `refresh`."""
        if not self.optimizer.state:
            self._apply([None] * len(self.masters), 0, 0)  # an optimiser makes its state in its first step
        return {
            f"{self.name}.{index}.{key}": tensor
            for index, master in enumerate(self.masters)
            for key, tensor in {"weight": master, **self.optimizer.state[master]}.items()
        }

    def refresh(self, indices: Sequence[int] | None = None) -> None:
        """Bring the weights that the model computes with up to date."""
        for index in (indices or range(len(self.masters))) if self.processes == 1 else ():
            self.parameters[index].data.copy_(self.masters[index])

    def finish(self) -> None:
        for parameter, master in zip(self.parameters, self.masters, strict=True) if self.processes == 1 else ():
            parameter.data = master

    def _accumulate(self, sums: dict[int, Tensor]) -> None:
        for index, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is not None:
                gradient, parameter.grad = gradient.to(self.placement.home), None
                sums[index] = sums[index].add_(gradient) if index in sums else gradient.float()

    def _apply(self, gradients: list[Tensor | None], scale: float, share: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak * (share > 0 if self.steady else share) * group.get("scale", 1)
        bucket, size = [], 0
        for index, master in enumerate(self.masters):
            gradient, gradients[index] = gradients[index], None
            master.grad = torch.zeros_like(master) if gradient is None else gradient.to(master.device).float()
            if scale != 1:
                master.grad.mul_(scale)
            if index in self.sparse:
                master.grad.mul_(master != 0)
            bucket.append(index)
            size += master.numel()
            if size >= _BUCKET[master.is_cpu] or index == len(self.masters) - 1:
                self.optimizer.step()  # it passes over the tensors that have no gradient
                self.optimizer.zero_grad()
                self.refresh(bucket)
                bucket, size = [], 0
