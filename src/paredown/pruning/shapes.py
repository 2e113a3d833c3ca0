"""The shapes that a config can hold and that meet the user's size. Needs no weights."""

from dataclasses import dataclass

from paredown.errors import ParedownError
from paredown.options import ShapeOptions
from paredown.sizes import format_count, parse_layers, parse_size
from paredown.structure import Structure

_WINDOW = 0.03  # of the original's parameters: how far below the size a shape may fall


@dataclass(frozen=True)
class Candidate:
    depth: int
    width: int  # of each MLP
    parameters: int
    layers: list[int] | None = None  # where the user has chosen them


def candidates(structure: Structure, options: ShapeOptions, bytes_each: int) -> list[Candidate]:
    """For each depth the widest shape within the size: those that come close to it, or else the closest one."""
    (tower,) = structure.family.towers
    field = structure.family.dims[tower.branch("mlp").dim].field
    full_depth, full_width, total = structure.depth(tower), structure.shape[field], structure.count()
    if not options.asks_for_shape:
        raise ParedownError("No size was given. Say what should remain, for example --keep 75%.")
    layers = None if options.keep_layers is None else parse_layers(options.keep_layers, full_depth)
    depth, width = len(layers) if layers else options.num_hidden_layers, options.intermediate_size
    if options.num_hidden_layers not in (None, depth):
        raise ParedownError(f"--keep-layers names {depth} layers, which contradicts --num-hidden-layers. Give one.")
    for name, wanted, present in (("num-hidden-layers", depth, full_depth), ("intermediate-size", width, full_width)):
        if wanted and wanted > present:
            raise ParedownError(f"--{name} {wanted} is more than the model's {present}. Pruning cannot add any.")

    def candidate(depth: int, width: int) -> Candidate:
        return Candidate(depth, width, structure.count({tower.depth: depth, field: width}), layers)

    if options.keep is None:
        return [candidate(depth or full_depth, width or full_width)]
    budget = parse_size(options.keep).parameters(total, bytes_each)
    if budget > total:
        raise ParedownError(
            f"--keep {options.keep} is more than the model's {format_count(total)} parameters. Give a smaller size."
        )
    per_neuron = total - candidate(full_depth, full_width - 1).parameters
    step = next((step for step in (256, 128) if step * per_neuron <= _WINDOW * total), 32)
    widths = [width] if width else [full_width, *reversed(range(step, full_width, step))]
    depths = [depth] if depth else range(full_depth, 0, -1)
    widest = (next((c for w in widths if (c := candidate(d, w)).parameters <= budget), None) for d in depths)
    if not (fitting := [shape for shape in widest if shape]):
        least = candidate(depths[-1], widths[-1]).parameters
        raise ParedownError(
            f"--keep {options.keep} cannot be reached. The smallest reachable size is {least} parameters "
            f"({format_count(least)}, --keep {-(-1000 * least // total) / 10}%), with {depths[-1]} of {full_depth} "
            f"layers and {widths[-1]} of {full_width} MLP neurons."
        )
    close = [shape for shape in fitting if shape.parameters >= budget - _WINDOW * total]
    return close or [max(fitting, key=lambda shape: shape.parameters)]
