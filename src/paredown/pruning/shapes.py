"""The shapes of a whole model that meet the user's size. Needs no weights."""

from dataclasses import dataclass, fields
from functools import reduce
from typing import Any

import numpy

from paredown.errors import ParedownError
from paredown.family import Shape
from paredown.options import ShapeOptions, build, settings
from paredown.pruning.towers import HEADS, HIDDEN, KV_HEADS, LAYERS, MLP, WINDOW, TowerShapes, describe
from paredown.sizes import format_count, parse_size
from paredown.structure import Structure

# A shape is left out if it cuts some axis to less than this share of what the most even shape leaves of it.
_LOPSIDED = 0.4
_TOWER_OPTIONS = ("keep", "keep_layers", LAYERS, MLP, HEADS, KV_HEADS, HIDDEN)
_NEVER = 2**60


@dataclass(frozen=True)
class Candidate:
    shape: dict[str, int]
    parameters: int


@dataclass(frozen=True)
class _Ways:
    """Of shaping one config. The arrays have an entry for each way."""

    own: TowerShapes
    frames: list[dict[str, int]]
    widths: list[int]
    numbers: numpy.ndarray  # among all frames at all widths
    saved: numpy.ndarray  # parameters
    step: numpy.ndarray  # what the next wider MLP would add

    def shape(self, way: int) -> dict[str, int]:
        frame, width = divmod(int(self.numbers[way]), len(self.widths))
        return self.own.part.qualified(self.frames[frame] | {MLP: self.widths[width]})

    def least_shares(self, ways: numpy.ndarray) -> numpy.ndarray:
        distinct, places = numpy.unique(ways, return_inverse=True)
        return numpy.array([self.own.least_share(self.own.part.own(self.shape(way))) for way in distinct])[places]


class Shapes:
    """Creating one checks the sizes that the user has fixed."""

    def __init__(self, structure: Structure, options: ShapeOptions, vocabulary: int = 0) -> None:
        check_prunable(structure, options)
        self.structure, self.options, self.full = structure, options, structure.shape
        towers, own = structure.family.towers, _tower_options(structure, options)
        self.configs: dict[str, TowerShapes] = {}  # towers that share a config share their shapes
        for tower in towers:
            limits = vocabulary * (not tower.scope), getattr(options, "alignment", 1)
            self.configs.setdefault(tower.config, TowerShapes(structure.part(tower), own[tower.config], *limits))
        self.towers = {tower.name: self.configs[tower.config] for tower in towers}

    def candidates(self, bytes_each: int) -> list[Candidate]:
        """Those that come close to the size, or else the closest one. Without a size, the one that the user gave."""
        total, keep = self.structure.count(), self.options.keep
        budget = size_of(self.structure, self.options, bytes_each)
        ways = [self._ways(own, bytes_each) for own in self.configs.values()]
        sizes = total - reduce(numpy.add.outer, [each.saved for each in ways])

        def candidate(index: Any) -> Candidate:
            shapes = (each.shape(way) for each, way in zip(ways, index, strict=True))
            return Candidate(reduce(dict.__or__, shapes, self.full), int(sizes[tuple(index)]))

        if sizes.min() > budget:
            best = candidate(numpy.unravel_index(sizes.argmin(), sizes.shape))
            raise unreachable(keep, best.parameters, total, f"with {self.describe(best.shape)}")
        steps = reduce(numpy.minimum.outer, [each.step for each in ways])
        loose = 3 if self.options.uneven and len(ways) > 1 else 1  # uneven blocks take up what a coarse shape leaves
        close = numpy.argwhere(_closest(sizes, steps, budget, loose * total if keep else _NEVER))
        shares = numpy.min([each.least_shares(close[:, number]) for number, each in enumerate(ways)], axis=0)
        return list(map(candidate, close[shares >= _LOPSIDED * shares.max()]))

    def has_own_size(self, tower: str) -> bool:
        return len(self.configs) > 1 and self.towers[tower].options.keep is not None

    def as_options(self, shape: Shape) -> dict[str, Any]:
        """Those that ask for exactly this shape."""
        exact = {
            name: {f: size for f, size in own.part.own(shape).items() if f in own.given}
            for name, own in self.towers.items()
        }
        pairs = [f"{name}.{field}={size}" for name, sizes in exact.items() for field, size in sizes.items()]
        return {"tower": pairs} if len(exact) > 1 else next(iter(exact.values()))

    def describe(self, shape: Shape) -> str:
        texts = {name: describe(own.part.own(shape), own.full) for name, own in self.towers.items()}
        return "; ".join(f"{name}: " * (len(texts) > 1) + text for name, text in texts.items())

    def _ways(self, own: TowerShapes, bytes_each: int) -> _Ways:
        total, sized = self.structure.count(), self.has_own_size(own.part.tower.name)
        if self.options.keep is None and not sized:
            shape = own.exact()
            return _Ways(own, [shape], [shape[MLP]], *numpy.array([[0], [total - own.part.count(shape)], [_NEVER]]))
        frames, counts = own.table(coarse=len(self.configs) > 1)
        steps = -numpy.diff(counts, prepend=_NEVER).flatten()
        counts, numbers = counts.flatten(), numpy.arange(counts.size)
        if sized:
            outer = own.part.count({LAYERS: 0})
            budget = outer + parse_size(own.options.keep or 1).parameters(total - outer, bytes_each)
            if counts.min() > budget:
                raise ParedownError(
                    f"The {own.part.tower.name} tower cannot be cut to {own.options.keep}. Its blocks keep at least "
                    f"{format_count(counts.min() - outer)} of their {format_count(total - outer)} parameters."
                )
            numbers, steps = numbers[_closest(counts, steps, budget, total - outer)], numpy.full_like(steps, _NEVER)
        return _Ways(own, frames, own.widths, numbers, total - counts[numbers], steps[numbers])


def check_prunable(structure: Structure, options: ShapeOptions) -> None:
    if structure.uneven:
        raise ParedownError("This model's layers are uneven, so it cannot be pruned again. Start from its original.")
    if not options.asks_for_shape:
        raise ParedownError("No size was given. Say what should remain, for example --keep 75%.")


def size_of(structure: Structure, options: ShapeOptions, bytes_each: int) -> int:
    """The most parameters that --keep allows."""
    total = structure.count() + structure.spare
    if (budget := parse_size(options.keep or 1).parameters(total, bytes_each)) > total:
        raise ParedownError(
            f"--keep {options.keep} is more than the model's {format_count(total)} parameters. Give a smaller size."
        )
    return budget


def unreachable(keep: Any, least: int, total: int, how: str) -> ParedownError:
    return ParedownError(
        f"--keep {keep} cannot be reached. The smallest reachable size is {least} parameters "
        f"({format_count(least)}, --keep {-(-1000 * least // total) / 10}%), {how}."
    )


def _closest(sizes: numpy.ndarray, steps: numpy.ndarray, budget: int, total: int) -> numpy.ndarray:
    """Which fit, and would not with any wider MLP; of those, the ones within the window, or else the largest."""
    fitting = (sizes <= budget) & (sizes + steps > budget)
    close = fitting & (sizes >= budget - WINDOW * total)
    return close if close.any() else (numpy.arange(sizes.size) == (sizes * fitting).argmax()).reshape(sizes.shape)


def _tower_options(structure: Structure, options: ShapeOptions) -> dict[str, ShapeOptions]:
    """By config. An exact size that names no tower holds for the main one, or else for all."""
    towers = {tower.name: tower.config for tower in structure.family.towers}
    if len(towers) == 1:
        if options.tower:
            raise ParedownError("--tower is for models with several towers, and this has one. Give its sizes directly.")
        return dict.fromkeys(towers.values(), options)
    shared = {
        field.name: getattr(options, field.name)
        for field in fields(ShapeOptions)
        if field.name not in ("keep", "tower")
    }
    lesser = {name: shared[name] for name in ("for_", "uneven")} if structure.main else shared
    given = {tower.config: dict(lesser if tower.scope else shared) for tower in structure.family.towers}
    for key, value in settings(options.tower, "--tower", "vision.keep=50%").items():
        name, _, option = key.partition(".")
        if name not in towers or (option := option.replace("-", "_")) not in _TOWER_OPTIONS:
            raise ParedownError(
                f"--tower {key} is not known. Write TOWER.OPTION=VALUE with one of the towers {', '.join(towers)}, "
                f"and one of the options {', '.join(_TOWER_OPTIONS)}."
            )
        given[towers[name]][option] = int(value) if value.isdecimal() else value
    return {config: build(ShapeOptions, keywords) for config, keywords in given.items()}
