"""Narrows the residual stream: which part of it stays, and how the layers that read it make do with that part."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, rms_norm

from paredown.calibration import Gram, product
from paredown.family import Bridge
from paredown.losses import chunks
from paredown.plan import Plan
from paredown.pruning.draft import Draft
from paredown.pruning.refit import DAMPING
from paredown.pruning.survey import Survey
from paredown.solvers import Surgeon, ridge_regression
from paredown.structure import Structure
from paredown.surgery import cut, transform
from paredown.taps import Site
from paredown.tuning import release_memory

_DAMPING = 0.3  # of the Fisher information, which comes from few tokens
_RIDGE = 0.02  # for as many tokens as there are channels
# The bias of every refitted LayerNorm. Its output otherwise has zero mean, so this gives readers a constant input.
_CONSTANT = 0.125


class Axes:
    """The directions of the stream, by how much of what is read from it each explains (reduced-rank regression)."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        values, vectors = torch.linalg.eigh(survey.reading)
        self.root = vectors * (values.clamp(min=0) + _DAMPING * values.mean() + 1e-30).sqrt()
        self.explained, self.vectors = torch.linalg.eigh(self.root.T @ survey.spread @ self.root)  # ascending

    def cost(self, size: int) -> float:
        """The estimated KL divergence from keeping only `size` directions."""
        return self.explained[: len(self.explained) - size].clamp(min=0).sum().item()

    def rotation(self, size: int) -> Plan:
        centred = self.survey.centred
        directions = (self.root @ self.vectors).flip(1)[:, : size - centred]
        if not centred:
            return Plan(bases={"hidden": torch.linalg.qr(directions).Q})
        # LayerNorm removes the mean. So one direction is given up, and a reflection makes it the new stream's mean.
        basis = nn.functional.pad(torch.linalg.qr(directions - directions.mean(0)).Q, (0, 1))
        mirror = nn.functional.normalize(torch.eye(size)[-1] - size**-0.5, dim=0)
        return Plan(bases={"hidden": basis - 2 * torch.outer(basis @ mirror, mirror)})

    def channels(self, size: int) -> Plan:
        """Those from which the others are best predicted."""
        full = len(self.root)
        kept = Surgeon(self.root.T, self.survey.spread.clone(), ridge=1e-3).thin(
            torch.arange(full).view(1, -1, 1), size
        )
        return Plan(indices={"hidden": kept[0].tolist()})


@dataclass
class Width:
    """One way to narrow the stream, on the device."""

    structure: Structure
    plan: Plan
    device: torch.device
    dim: str = "hidden"

    @cached_property
    def matrix(self) -> Tensor:
        """(old, new), with orthonormal columns."""
        if (basis := self.plan.bases.get(self.dim)) is None:
            basis = torch.eye(self.structure.size(self.dim))[:, self.plan.indices[self.dim]]
        return basis.to(self.device)

    @property
    def cutting(self) -> Plan:
        """The plan, with its basis on the device."""
        return self.plan | Plan(bases={self.dim: self.matrix} if self.plan.bases else {})

    def project(self, stream: Tensor) -> Tensor:
        if self.dim in self.plan.indices:
            return stream[..., self.plan.indices[self.dim]]
        return (
            product(stream.flatten(0, -2).T, self.matrix.to(stream.dtype), stream.dtype)
            .to(stream.dtype)
            .unflatten(0, stream.shape[:-1])
        )

    def plain_norm(self, prefix: str, norm: nn.Module, gain: Tensor | None = None) -> dict[str, Tensor]:
        """The tensors of the narrow model's norm, once its gains have moved into the layers that read it."""
        gain = torch.ones(self.matrix.shape[1]) if gain is None else gain.cpu()
        tensors = {f"{prefix}.weight": gain - self.structure.family.norm_offset}
        return tensors | ({f"{prefix}.bias": _CONSTANT * gain} if isinstance(norm, nn.LayerNorm) else {})


class Reading:
    """Learns the matrix that turns what a narrow layer is given into what the original layer was given."""

    def __init__(self, width: Width, norm: Any) -> None:
        """`norm` is the original's, between the stream and its readers; None if they read the stream itself."""
        self.width, self.norm, self.tokens = width, norm, 0
        full, size = width.matrix.shape
        self.gram, self.cross = width.matrix.new_zeros(size, size), width.matrix.new_zeros(size, full)

    def add(self, given: Tensor, narrow: Tensor) -> None:
        """Rows of what the original's readers are `given`, and of the `narrow` stream at the same place."""
        size = narrow.shape[-1:]
        if isinstance(self.norm, nn.LayerNorm):
            narrow = layer_norm(narrow, size, eps=self.norm.eps) + _CONSTANT
        elif self.norm is not None:
            narrow = rms_norm(narrow, size, eps=getattr(self.norm, "variance_epsilon", None) or self.norm.eps)
        self.gram += product(narrow, narrow, narrow.dtype)
        self.cross += product(narrow, given, narrow.dtype)
        self.tokens += len(narrow)

    def matrix(self) -> Tensor:
        """(old, new): a reader's weight times this is its new weight."""
        # The regression is drawn to the projection's inverse, at a scale that is fitted too.
        norm, inverse, constant = self.norm, self.width.matrix.T, torch.zeros_like(self.cross)
        if isinstance(norm, nn.LayerNorm):
            inverse = inverse - inverse.mean(0)
            constant += norm.bias.float() / (len(inverse) * _CONSTANT)
        if norm is not None:
            inverse = inverse * (norm.weight.float() + self.width.structure.family.norm_offset)
        cross, moved = self.cross - self.gram @ constant, self.gram @ inverse
        scale = (cross * inverse).sum() / (moved * inverse).sum().clamp(min=1e-30)
        ridge = max(_RIDGE * len(self.gram) / self.tokens, 1e-4)
        return (constant + scale * inverse).T + ridge_regression(self.gram.clone(), cross - scale * moved, ridge)


class Narrowing:
    """Narrows one block. If it has observed the original at work, it refits the block's readers and norms too."""

    def __init__(self, width: Width, original: nn.Module) -> None:
        self.width, self.branches = width, width.structure.tower.branches
        names = (name for b in self.branches for name in (b.entry, b.readers[0], b.closing_norm) if name)
        self.sites = [Site(name, "input") for name in names]
        self.readings = [Reading(width, b.norm and original.get_submodule(b.norm)) for b in self.branches]
        self.shrinkage = [0.0] * len(self.branches)  # the sum of the kept channels' sizes, relative to all channels'

    def observe(self, seen: Mapping[Site, Tensor], real: Tensor, pruned: Tensor | None) -> None:
        """`pruned` is the stream that really enters the block, where that is not the original's, narrowed."""
        for number, (branch, reading) in enumerate(zip(self.branches, self.readings, strict=True)):
            entering = seen[Site(branch.entry, "input")][real]
            narrow = self.width.project(entering) if pruned is None or number else pruned[real]
            reading.add(seen[Site(branch.readers[0], "input")][real], narrow)
            if branch.closing_norm:
                rows = seen[Site(branch.closing_norm, "input")][real].float()
                self.shrinkage[number] += (self.width.project(rows).std(-1) / (rows.std(-1) + 1e-20)).sum().item()

    def apply(self, draft: Draft) -> None:
        width, family = self.width, self.width.structure.family
        wide = copy.copy(draft)
        draft.cut(width.cutting, {draft.part.dims["hidden"].field: width.matrix.shape[1]})
        for branch, reading, shrinkage in zip(self.branches, self.readings, self.shrinkage, strict=True):
            if not reading.tokens:
                continue
            matrix = reading.matrix()
            for name in branch.readers:
                draft.store_matrix(name, wide.matrix(name, bias=False) @ matrix, bias=False)
            if branch.norm:
                draft.store(width.plain_norm(branch.norm, reading.norm))
            if branch.closing_norm:  # it now divides by the size of the kept channels alone
                gain = draft[name := f"{branch.closing_norm}.weight"] + family.norm_offset
                draft.store({name: gain * shrinkage / reading.tokens - family.norm_offset})


class Ends:
    """The narrow model's tensors outside its blocks. The large ones are computed when they are read."""

    def __init__(self, width: Width, read: Callable[[Iterable[str]], dict[str, Tensor]]) -> None:
        self.width, self.source, self.plan = width, read, width.plan
        self.bridged: dict[str, Tensor] = {}  # refitted, but not yet cut
        self.fitted: dict[str, Tensor] = {}
        self.maps: dict[str, Tensor] = {}  # the original tensor times this is the new one
        structure, size = width.structure, width.matrix.shape[1]
        if "pooled" in structure.family.dims:
            self.plan |= Plan(indices={"pooled": list(range(size))})
        for bridge in structure.family.bridges:
            (weight,) = read([f"{bridge.second}.weight"]).values()
            self.plan |= Plan(indices={bridge.dim: sorted(weight.float().norm(dim=0).topk(size).indices.tolist())})

    def repair(self, model: Any, survey: Survey) -> None:
        width, structure, tower = self.width, self.width.structure, self.width.structure.tower
        norm = model.get_submodule(tower.norm) if tower.norm else None
        last, features = survey.ends()
        *pooler, head = (f"{reader}.weight" for reader in tower.readers)
        reading = Reading(width, norm)
        reading.add(last if pooler else features, width.project(last))
        if pooler:
            pooled = Width(structure, self.plan, width.device, "pooled")
            self.fitted[pooler[0]] = transform(self.source(pooler)[pooler[0]], reading.matrix())[: len(reading.gram)]
            reading = Reading(pooled, None)
            reading.add(features, pooled.project(features))
        matrix, gain = reading.matrix(), None
        # Gemma multiplies its embeddings by the root of their width.
        scaled = hasattr(model.get_input_embeddings(), "embed_scale")
        entering = width.matrix * (len(matrix) / matrix.shape[1]) ** (0.5 * scaled)
        if embedding := structure.tied.get(head):
            # One matrix serves both ends. The head gets the one that it needs, and the final norm's gains are chosen so
            # that this is as like the embedding as may be. The first blocks' repair makes up for the difference.
            rows = self.source([embedding])[embedding]
            rows = rows[:: max(1, len(rows) // 8192)].to(matrix)
            needed, wanted = rows @ matrix, rows @ entering
            gain = needed.norm(dim=0).clamp(min=1e-12) / wanted.norm(dim=0).clamp(min=1e-12)
            gain = gain.copysign((needed * wanted).sum(0))
            matrix = matrix / gain
        elif scaled:
            self.maps[structure.names()[0]] = entering
        self.maps[embedding or head] = matrix
        for bridge in structure.family.bridges:
            if bridge.dim in survey.bridges:  # the data may lack its kind
                self._thin(bridge, *survey.bridges[bridge.dim])
            if bridge.reads:
                (last, features), reading = survey.ends(drawing=True), Reading(width, norm)
                reading.add(features, width.project(last))
                (weight,) = self.source([name := f"{bridge.first}.weight"]).values()
                own = reading.matrix() / (1 if gain is None else gain)
                self.fitted[name] = transform(weight[self.plan.indices[bridge.dim]], own)
        if norm is not None:
            self.fitted |= width.plain_norm(str(tower.norm), norm, gain)

    def _thin(self, bridge: Bridge, gram: Gram, tokens: int) -> None:
        """Choose its neurons, and refit the layer that reads them. Without a bias, there is no constant input."""
        width, damping = self.width, DAMPING[True]
        names = (f"{bridge.second}.{kind}" for kind in ("weight", "bias"))
        tensors = self.source(name for name in names if name in width.structure.weights)
        matrix = torch.column_stack(list(tensors.values())).to(width.device, torch.float32)
        inputs, (full, size) = matrix.shape[1], width.matrix.shape
        ridge, metric = damping.ridge(damping.removal, inputs, tokens), None if bridge.reads else width.matrix.T
        surgeon = Surgeon(matrix, gram.matrix()[:inputs, :inputs].clone(), ridge, metric)
        self.plan |= Plan(indices={bridge.dim: surgeon.thin(torch.arange(full).view(1, -1, 1), size)[0].tolist()})
        for (name, stored), fitted in zip(tensors.items(), surgeon.weight.split(full, 1), strict=True):
            self.bridged[name] = fitted.to(stored).reshape(stored.shape)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._tensor(name) for name in names}

    def _tensor(self, name: str) -> Tensor:
        structure, stored = self.width.structure, (self.source([name]) | self.bridged)[name]
        if name in self.fitted:
            return self.fitted[name].to(stored)
        plan = self.plan | self.width.cutting | Plan(bases={"hidden": self.maps[name]} if name in self.maps else {})
        if "vocab" not in structure.weights[name].dims:
            return (
                transform(stored, self.maps[name]) if name in self.maps else cut(structure, plan, {name: stored})[name]
            )
        result = stored.new_empty(len(stored), self.width.matrix.shape[1])
        release_memory(result.nbytes)
        for rows in chunks(result, 16_384):  # mapped anew for each part, so that the original is never all in memory
            result[rows] = cut(structure, plan, {name: self.source([name])[name][rows]})[name]
        return result
