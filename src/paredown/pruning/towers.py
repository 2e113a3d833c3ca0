"""The shapes that one tower's config can hold, under the user's options. Needs no weights."""

import math
from collections.abc import Iterator
from functools import cache

import numpy

from paredown.errors import ParedownError, first_line
from paredown.family import Shape
from paredown.options import ShapeOptions, flag
from paredown.sizes import parse_layers
from paredown.structure import Part, tower_config

LAYERS, MLP, HIDDEN, VOCAB = "num_hidden_layers", "intermediate_size", "hidden_size", "vocab_size"
HEADS, KV_HEADS, CROSS_HEADS = "num_attention_heads", "num_key_value_heads", "cross_heads"
WINDOW = 0.03  # of the original's parameters: how far below the size a shape may fall
_SOME = 8


class TowerShapes:
    """Creating one checks the sizes that the user has fixed."""

    def __init__(self, part: Part, options: ShapeOptions, vocabulary: int = 0, alignment: int = 1) -> None:
        self.part, self.options, self.full = part, options, part.shape
        self.portable = options.for_ == "all" and not options.uneven
        self.given = given = {field: getattr(options, field) for field in (LAYERS, MLP, HIDDEN, HEADS, KV_HEADS)}
        self.fixed: dict[str, int] = {field: size for field, size in (given | {VOCAB: vocabulary}).items() if size}
        self.layers = None if options.keep_layers is None else parse_layers(options.keep_layers, self.full[LAYERS])
        if self.layers and self.fixed.setdefault(LAYERS, len(self.layers)) != len(self.layers):
            raise ParedownError(
                f"--keep-layers names {len(self.layers)} layers, which contradicts --num-hidden-layers. Give one."
            )
        for field, size in self.fixed.items():
            if field not in self.full:
                raise ParedownError(f"{flag(field)} does not apply: a {part.config.model_type} config has none.")
            if size > self.full[field]:
                raise ParedownError(
                    f"{flag(field)} {size} is more than the model's {self.full[field]}. Pruning cannot add any."
                )
        if (part.tower.scope or not part.family.narrows) and self.fixed.setdefault(
            HIDDEN, self.full[HIDDEN]
        ) < self.full[HIDDEN]:
            raise ParedownError("--hidden-size does not apply: a tower for images keeps its width. Leave it out.")
        if self.layers and [self.pattern[layer] for layer in self.layers] != self.pattern[: len(self.layers)]:
            raise ParedownError(
                f"--keep-layers {options.keep_layers} changes the order of sliding and full attention, which llama.cpp "
                "would silently get wrong. Drop whole periods of the pattern, or add --for transformers."
            )
        per_neuron = part.count() - part.count({MLP: self.full[MLP] - 1})
        self.mlp_step = next((step for step in (256, 128) if step * per_neuron <= WINDOW * part.count()), 32)
        self.hidden_step = next((step for step in (256, 128, 64) if 8 * step <= self.full[HIDDEN]), 32)
        # As far as the original's widths are aligned.
        self.mlp_step = max(self.mlp_step, math.gcd(alignment, self.full[MLP]))
        self.hidden_step = max(self.hidden_step, math.gcd(alignment, self.full[HIDDEN]))
        self.attention_step = math.gcd(alignment, self.full[HEADS] * self.full["head_dim"])
        # Beside a language model, whose shapes are many, a vision tower gets only some depths and widths.
        self.sparse = bool(part.tower.scope and part.whole.main)
        if self.sparse:
            self.mlp_step *= max(1, self.full[MLP] // self.mlp_step // _SOME)
        self._config_fault = cache(self._ask_config)

    @property
    def pattern(self) -> list[str]:
        """Layer n of the result must be of the kind `pattern[n]`."""
        fixed = self.portable and self.part.family.fixed_pattern
        return list(self.part.config.layer_types) if fixed else [""] * self.full[LAYERS]

    def fault(self, shape: Shape) -> str | None:
        """Why this shape is not legal."""
        config = self.part.config
        groups = shape.get(KV_HEADS, shape[HEADS])
        group = self.full[HEADS] // self.full.get(KV_HEADS, self.full[HEADS])
        if shape[HEADS] % groups or shape[HEADS] // groups > group:
            return f"each key-value head must keep equally many of its {group} query heads"
        resizes = self.options.uneven and self.part.tower.resizable
        for rule in () if resizes else self.part.family.rules:
            if not rule.holds(shape, config):
                if not rule.runtime:
                    return (
                        f"in a {config.model_type} model, {rule.reason}"
                        + " (--uneven lifts this)" * self.part.tower.resizable
                    )
                if self.portable and rule.holds(self.full, config):
                    return f"in {rule.runtime}, {rule.reason} (--for transformers lifts this)"
        return None if self.part.tower.resizable else self._config_fault(shape[HIDDEN], shape[HEADS])

    def table(self, coarse: bool) -> tuple[list[dict[str, int]], numpy.ndarray]:
        """Each legal shape but for its MLP, and the whole model's parameters with it at each of the `widths`.

        A `coarse` one has only a few numbers of heads, since it will be combined with that of another tower.
        """
        shapes, counts, widths = [], [], numpy.array(self.widths)
        few = self._choices(HEADS, 1)[:: max(1, self.full[HEADS] // 4)]
        for frame in self.frames():
            if (
                coarse
                and self.part.tower.scope
                and not (frame[HEADS] in few and frame.get(CROSS_HEADS, frame[HEADS]) == frame[HEADS])
            ):
                continue
            (none, wider), (one, both) = (
                [self.part.count(frame | {LAYERS: d, MLP: w}) for w in (0, 1)] for d in (0, 1)
            )
            for depth in self._choices(LAYERS, max(1, self.sparse * self.full[LAYERS] // _SOME)):
                if not self.fault(shape := frame | {LAYERS: depth}):
                    shapes.append(shape)
                    counts.append(
                        none + depth * (one - none) + widths * (wider - none + depth * (both - one - wider + none))
                    )
        if not shapes:
            raise self._refusal()
        return shapes, numpy.stack(counts)

    @property
    def widths(self) -> list[int]:
        return self._choices(MLP, self.mlp_step)

    def frames(self, hidden: int | None = None) -> Iterator[dict[str, int]]:
        """The legal widths of the stream and of attention, widest first."""
        for width in [hidden] if hidden else self._choices(HIDDEN, self.hidden_step):
            for heads in self._attentions():
                frame = self.full | self.fixed | {HIDDEN: width} | heads
                if self._serves_well(heads) and not self.fault(frame):
                    yield frame

    def _choices(self, field: str, step: int) -> list[int]:
        if field in self.fixed:
            return [self.fixed[field]]
        return [self.full[field], *reversed(range(step, self.full[field], step))]

    def _attentions(self) -> list[dict[str, int]]:
        if CROSS_HEADS in self.full:
            return [
                {HEADS: own, CROSS_HEADS: n} for own in self._choices(HEADS, 1) for n in self._choices(CROSS_HEADS, 1)
            ]
        if KV_HEADS not in self.full:
            return [{HEADS: heads} for heads in self._choices(HEADS, 1)]
        pairs = ((heads, groups) for heads in self._choices(HEADS, 1) for groups in self._choices(KV_HEADS, 1))
        return [{HEADS: heads, KV_HEADS: groups} for heads, groups in pairs if heads % groups == 0]

    def _serves_well(self, heads: Shape) -> bool:
        """Whole quantization blocks in a row of the output projection, and an even split over two devices."""
        if any(self.given[f] for f in (HEADS, KV_HEADS, HIDDEN)) or all(
            self.full[field] == heads[field] for field in heads
        ):
            return True
        if heads[HEADS] * self.full["head_dim"] % self.attention_step:
            return False
        splits = all(size % 2 == 0 or size == 1 or self.full[field] % 2 for field, size in heads.items())
        large = self.portable and self.hidden_step == 256
        return heads[HEADS] * self.full["head_dim"] % min(self.hidden_step, self.full[HIDDEN] // 4) == 0 and (
            splits or not large
        )

    def exact(self) -> dict[str, int]:
        """All else stays whole, but for the heads that have to follow."""
        shape = self.full | self.fixed
        options = [shape]
        for heads in self._attentions():
            whole_groups = heads[HEADS] * self.full.get(KV_HEADS, 1) == self.full[HEADS] * heads.get(KV_HEADS, 0)
            if whole_groups if self.fixed.keys() & {HEADS, KV_HEADS} else self._fills(shape | heads):
                options.append(shape | heads)
        if legal := next((option for option in options if not self.fault(option)), None):
            return legal
        raise self._refusal()

    def _fills(self, shape: Shape) -> bool:
        return shape[HEADS] * shape["head_dim"] == shape[HIDDEN]

    def _refusal(self) -> ParedownError:
        asked = self.full | self.fixed
        if KV_HEADS in self.fixed and HEADS not in self.fixed:
            asked[HEADS] = asked[KV_HEADS] * self.full[HEADS] // self.full[KV_HEADS]
        free = TowerShapes(self.part, ShapeOptions(keep=1, for_=self.options.for_, uneven=self.options.uneven))
        axes = [field for field in (HIDDEN, HEADS, KV_HEADS) if field in self.full]
        nearest = min(
            free.frames(),
            key=lambda frame: sum(abs(frame[f] / asked[f] - 1) * (1 + 3 * (f in self.fixed)) for f in axes),
        )
        given = " ".join(
            f"{flag(field)} {size}" for field, size in self.fixed.items() if self.given.get(field, 1) or field == LAYERS
        )
        hint = " ".join(f"{flag(field)} {nearest[field]}" for field in axes)
        fix = "Keep more layers" if all(nearest[f] == asked[f] for f in axes) else f"The nearest legal shape is {hint}"
        return ParedownError(f"{given} is not a legal shape: {self.fault(asked)}. {fix}.")

    def _ask_config(self, hidden: int, heads: int) -> str | None:
        """The config class has the last word: Phi-3's, for one, checks its rotary factors against these two."""
        shape = {HIDDEN: hidden, HEADS: heads} | ({KV_HEADS: heads} if KV_HEADS in self.full else {})
        config = tower_config(self.part.whole.resized(self.part.qualified(shape), {}), self.part.tower)
        try:
            type(config).from_dict(config.to_dict())
        except Exception as error:  # config validation raises classes of its own
            return f"transformers refuses it ({first_line(error.__cause__ or error)})"
        return None

    def least_share(self, shape: Shape) -> float:
        """Of any axis that the user has left free."""
        return min(shape[field] / self.full[field] for field in self.full.keys() - self.fixed.keys())


def describe(shape: Shape, full: Shape) -> str:
    words = {LAYERS: "layers", MLP: "MLP neurons", HEADS: "heads", KV_HEADS: "key-value heads", HIDDEN: "channels"}
    cuts = [f"{shape[f]} of {full[f]} {word}" for f, word in words.items() if f in full and shape[f] < full[f]]
    return ", ".join(cuts) or "every layer whole"
