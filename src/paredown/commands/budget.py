"""The tokens of each stage, and the time that they will take."""

from dataclasses import dataclass

from paredown.commands.resources import Pace

# The time for one token, in forward passes of the original.
WRITE, CALIBRATE, _SCORE = 2.0, 3.2, 1.5
_DESCRIBE = 2.5
POLISH = 1.8  # on top of calibration, unless the effort is fast
LEARN = 3.0  # and for a student of its size
_SOLVING = 3  # the solver takes as long as this many calibration tokens for each neuron


@dataclass(frozen=True)
class Budget:
    """Tokens by stage."""

    own: int  # written for calibration and training
    own_held_out: int
    own_validation: int
    calibration: int
    training: int
    scoring: int  # over all models
    pace: Pace
    writing_rows: int
    neurons: int  # of one MLP
    paged: bool
    pruning_cost: float  # of one token, in forward passes
    training_cost: float
    max_time: float | None = None
    batch_tokens: int = 0
    most: int = 0  # of training, however fast it turns out to be
    ranking: int = 0
    sample: int = 0  # the tokens that an image and its texts count as
    search: int = 0  # of UPop, over all of its searches
    sweep: int = 0  # further sizes
    described: int = 0  # of images for which the original writes the captions or answers
    distinct: int = 0  # of the samples that calibration and training use
    looks: float = 0  # passes of a remembered vision tower for each of those
    glances: int = 0  # the images on which that tower is calibrated
    decoding: float = 0  # steps of writing and drawing, for each described sample
    rounding: int = 0  # of calibration for single weights
    examining: int = 0  # the same for all of the evaluation

    @property
    def written(self) -> int:
        return self.own + self.own_held_out + self.own_validation

    @property
    def stages(self) -> dict[str, tuple[int, float]]:
        """(tokens, seconds) by stage."""
        token, least = self.pace.token, self.pace.least
        image, pruning = self.pace.image / max(1, self.sample), self.calibration + _SOLVING * self.neurons
        writing_steps = max(80, 1.5 * self.written / self.writing_rows)  # rows that end early leave their batch
        stages = {
            "write": (self.written, self.written * WRITE * token + writing_steps * least),
            "describe": (
                self.described,
                self.described * (_DESCRIBE * token + self.decoding / max(1, self.sample) * least),
            ),
            "look": (self.distinct * bool(image), self.distinct * self.looks * image),
            "prune": (self.calibration, (pruning * token + self.glances * self.pace.image) * self.pruning_cost),
            "round": (self.rounding, (self.rounding + _SOLVING * self.neurons) * CALIBRATE * token),
            "search": (self.search, self.search * LEARN * token),
            "rank": (self.ranking, self.ranking * _SCORE * token),
            "train": (self.training, self.training * self.training_cost * token),
            "evaluate": (
                self.scoring,
                self.scoring * (_SCORE * token + 1.3 * image) + self.examining * least,
            ),
        }
        tokens, seconds = stages["search" if self.search else "prune"]
        stages["sweep"] = self.sweep * tokens, self.sweep * seconds
        return {name: stage for name, stage in stages.items() if stage[0]}

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.stages.values())
