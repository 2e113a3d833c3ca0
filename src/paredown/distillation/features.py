"""Losses on what happens inside the models: hidden states, attention maps, and a vision tower's features."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, linear, one_hot

from paredown.losses import exact_dtype
from paredown.options import DistillOptions
from paredown.plan import Plan
from paredown.structure import Part, Structure
from paredown.taps import Site

_PROJECTION_RATE = 0.1  # divided by the width: each of a row's values moves the output alike
_TINY = 1e-12


@dataclass(frozen=True)
class Pairing:
    """What corresponds in the teacher to each of the student's blocks."""

    streams: list[int]  # the block whose output it should give
    blocks: list[int]  # the block whose attention it should have
    heads: list[Tensor]  # (its heads, that block's heads): each row says which maps to average
    projection: Tensor | None  # (the teacher's width, the student's) at the start; None if the streams are the same


def pair(whole: Structure, original: Structure, plan: Plan | None, seed: int, tower: int = 0) -> Pairing:
    """By the plan that made the student from the teacher, else evenly."""
    student, teacher = _parts(whole, original, tower)
    depth, deeper = student.depth, teacher.depth
    blocks = streams = [max(0, round((number + 1) * deeper / depth) - 1) for number in range(depth)]
    if plan:  # a block is repaired to stand in for the dropped ones that follow it
        blocks = plan.kept_layers(original, teacher.tower)
        streams = [following - 1 for following in (*blocks[1:], deeper)]
    heads = []
    for number, block in enumerate(blocks):
        ours, theirs = _heads(student, number), _heads(teacher, block)
        if plan and (kept := plan.kept(original, f"{teacher.tower.scope}heads", teacher.tower, block)):
            heads.append(one_hot(torch.tensor(kept), theirs).float())
        else:  # both sets of heads are laid along one line, and are paired as far as they overlap
            heads.append(torch.eye(theirs).repeat_interleave(ours, 0).view(ours, theirs, theirs).mean(1))
    narrowing = plan and Plan() if teacher.tower.scope else plan  # a plan narrows the main tower alone
    sizes = student.size("hidden"), teacher.size("hidden")
    return Pairing(streams, blocks, heads, _projection(*sizes, narrowing, seed))


class Matching(nn.Module):
    """Each loss is a mean over the blocks and a sum over the real tokens. The projections are trained, not exported."""

    def __init__(
        self, whole: Structure, original: Structure, pairing: Pairing, options: DistillOptions, tower: int = 0
    ) -> None:
        super().__init__()
        student, teacher = _parts(whole, original, tower)
        self.tower, name = student.tower, f"{student.tower.name} " * (len(whole.family.towers) > 1)
        self.options, self.heads, self.learning_rate = options, pairing.heads, _PROJECTION_RATE / student.size("hidden")
        numbers = range(len(pairing.blocks))
        chosen = [(len(numbers) - 1) // 2] if options.hidden_loss == "hint" else numbers
        self.streams = [(_stream(student, n), _stream(teacher, pairing.streams[n])) for n in chosen]
        self.maps = [(_maps(student, n), _maps(teacher, pairing.blocks[n])) for n in numbers]
        self.streams, self.maps = self.streams * bool(options.hidden_weight), self.maps * bool(options.attention_weight)
        self.terms = [f"{name}hidden_{options.hidden_loss}"] * bool(self.streams) + [f"{name}attention"] * bool(
            self.maps
        )
        self.outputs = [(Site(self.tower.output, "output"),) * 2] * bool(self.tower.output and options.vision_weight)
        self.terms += [f"{name}features"] * len(self.outputs)
        pairs = [*self.streams, *self.outputs, *self.maps]
        self.ours, self.theirs = ([pair[side] for pair in pairs] for side in (0, 1))
        start, count = pairing.projection, len(self.streams) + len(self.outputs)
        self.projections = nn.ParameterList([] if start is None else [start.clone() for _ in range(count)])

    def forward(self, ours: Mapping[Site, Tensor], theirs: Mapping[Site, Tensor], real: Tensor) -> dict[str, Tensor]:
        hidden, attention, features = [], [], []
        loss = cosine_distance if self.options.hidden_loss == "cosine" else relative_error
        for number, (one, other) in enumerate([*self.streams, *self.outputs]):
            stream = linear(ours[one], self.projections[number]) if self.projections else ours[one]
            if number < len(self.streams):
                hidden.append(loss(stream, theirs[other]))
            else:
                features.append(relative_error(stream, theirs[other]) + cosine_distance(stream, theirs[other]))
        for (one, other), heads in zip(self.maps, self.heads, strict=False):
            attention.append(attention_kl(ours[one], theirs[other], heads))
        weights = self.options.hidden_weight or 0, self.options.attention_weight, self.options.vision_weight or 0
        weighted = zip(weights, (hidden, attention, features), strict=True)
        sums = [weight * torch.stack(parts).mean(0)[real].sum() for weight, parts in weighted if parts]
        return dict(zip(self.terms, sums, strict=True))


def relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Each token's mean squared error, over the teacher's mean square: a few tokens have huge activations."""
    error, size = (torch.linalg.vector_norm(x, dim=-1, dtype=exact_dtype(x)) for x in (student - teacher, teacher))
    return (error / size.clamp(min=_TINY)).square()


def cosine_distance(student: Tensor, teacher: Tensor) -> Tensor:
    return 1 - cosine_similarity(student.to(exact_dtype(student)), teacher.to(exact_dtype(teacher)), dim=-1)


def attention_kl(student: Tensor, teacher: Tensor, heads: Tensor) -> Tensor:
    """For each query, the mean over the student's heads of KL(teacher || student). Maps are (rows, heads, q, k)."""
    student, teacher = student.to(exact_dtype(student)), teacher.to(exact_dtype(teacher))
    target = torch.einsum("st,btqk->bsqk", heads.to(teacher), teacher)
    return (target * (target.clamp(min=_TINY) / student.clamp(min=_TINY)).log()).sum(-1).mean(1)


def _projection(narrow: int, wide: int, plan: Plan | None, seed: int) -> Tensor | None:
    if plan and "hidden" in plan.bases:
        return plan.bases["hidden"].float()
    if plan and "hidden" in plan.indices:
        return one_hot(torch.tensor(plan.indices["hidden"]), wide).T.float().contiguous()
    if narrow == wide:  # relatives share their basis; for strangers, this start is as good as any
        return None if plan else torch.eye(wide)
    return torch.randn(wide, narrow, generator=torch.Generator().manual_seed(seed)) / narrow


def _parts(student: Structure, teacher: Structure, tower: int) -> tuple[Part, Part]:
    return student.part(student.family.towers[tower]), teacher.part(teacher.family.towers[tower])


def _heads(part: Part, block: int) -> int:
    return part.size("heads", part.own(part.whole.block_shape(part.tower, block)))


def _stream(part: Part, block: int) -> Site:
    return Site(part.tower.prefix(block)[:-1], "output")


def _maps(part: Part, block: int) -> Site:
    return Site(part.tower.prefix(block) + part.tower.branch("attention").modules[0], "attention")
