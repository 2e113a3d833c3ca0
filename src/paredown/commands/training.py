"""The stage in which a job trains. Under torchrun, this is the only one in which all processes take part."""

import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from paredown.checkpoint.source import Source
from paredown.commands.budget import Budget
from paredown.commands.budgeting import own_share
from paredown.commands.journal import Journal
from paredown.data.corpus import Corpus
from paredown.data.samples import count_tokens
from paredown.distillation.cache import Cache
from paredown.distillation.lessons import Lessons
from paredown.distillation.recovery import Recovery, Training, teaching
from paredown.options import DistillOptions
from paredown.progress import Progress
from paredown.training.checkpoints import Checkpoints
from paredown.training.schedule import Schedule

_WARM_UP_SHARE, _LEAST_WARM_UP = 1 / 50, 4
_VALIDATED_EVERY = 10  # times its own tokens, at the most often
_CACHED_FROM = 1.5  # passes over the data
_COUNTED = 2_000_000  # tokens whose steps are counted exactly
_RANKED_SPARE = 50_000  # tokens that are packed ahead of training


@dataclass
class TrainingStage:
    recovery: Recovery
    judge: Source  # whose loss says which samples are easy
    corpus: Corpus
    budget: Budget
    length: int  # of a sample
    journal: Journal
    progress: Progress

    def prepare(self, deadline: float | None, reserved_disk: int) -> None:
        """The chief decides here; a resumed run and the other processes read what it decided."""
        options, budget, corpus = self.recovery.options, self.budget, self.corpus
        ranked = self.journal.once("ranked", self._rank) if options.easiest else None
        self.lessons = Lessons(
            corpus,
            options.seed,
            self.length,
            budget.batch_tokens,
            self.recovery.setup.long_len,
            own_share(options),
            budget.calibration,
            ranked and (ranked["own"][0], ranked["user"][0]),
        )
        decided = self.journal.once("schedule", lambda: self._decide(ranked, deadline))
        self.schedule = Schedule(**decided["schedule"])
        repeats = decided["repeats"] and (self.judge.task.talks or not self.judge.task.sees)  # others crop anew
        if isinstance(options, DistillOptions) and options.can_cache and (options.cache or repeats):
            self.recovery = replace(self.recovery, cache=self._cache(options, reserved_disk))

    def run(self, saves: bool) -> tuple[Iterator[dict[str, Tensor]], Training]:
        recovery = self.recovery
        every = recovery.options.save_every if saves else 0
        checkpoints = Checkpoints(recovery.folder / "checkpoints", every, recovery.hardware.team)
        title = "Distilling" if isinstance(recovery.options, DistillOptions) else "Training"
        with self.progress.stage(title, 1.0) as advance:
            tensors, training = recovery.run(self.lessons, self.schedule, checkpoints, advance, self.progress.say)
        self.progress.seconds[title] = max(self.progress.seconds[title], training.history.clock[-1])  # if it resumed
        return tensors, training

    def _rank(self) -> dict[str, Any]:
        recovery, share = self.recovery, float(self.recovery.options.easiest or 1)
        wanted = math.inf if recovery.options.epochs else 1.2 * self.budget.training + _RANKED_SPARE
        hardware = replace(recovery.hardware, pass_tokens=recovery.setup.pass_tokens)
        with (
            self.progress.stage("Ranking samples", self.budget.ranking) as advance,
            teaching(self.judge, hardware, self.budget.paged, recovery.folder) as judge,
        ):
            judge.sight = recovery.sights[1]
            sides = {"own": self.corpus.own, "user": self.corpus.first_pass()}
            return {side: judge.easiest(samples, share, wanted, hardware, advance) for side, samples in sides.items()}

    def _decide(self, ranked: dict[str, Any] | None, deadline: float | None) -> dict[str, Any]:
        options, budget, share = self.recovery.options, self.budget, own_share(self.recovery.options)
        own, user = count_tokens(self.corpus.own), self.corpus.count(math.inf if options.epochs else budget.training)
        if ranked:
            own, user = ranked["own"][1], ranked["user"][1]
        one_pass = own + user if share is None or not (own and user) else own if share == 1 else user / (1 - share)
        tokens = options.epochs * one_pass if options.epochs else budget.most
        steps = options.steps or self.lessons.steps_for(tokens, 1 if deadline else _COUNTED)
        likely = min(steps, budget.training / budget.batch_tokens) if deadline else steps
        warm_up = options.warmup_steps or max(_LEAST_WARM_UP, round(likely * _WARM_UP_SHARE))
        between = math.ceil(_VALIDATED_EVERY * count_tokens(self.corpus.validation) / budget.batch_tokens)
        schedule = Schedule(steps, deadline and deadline - time.monotonic(), warm_up, options.max_grad_norm, between)
        return {"schedule": asdict(schedule), "repeats": likely * budget.batch_tokens >= _CACHED_FROM * (own + user)}

    def _cache(self, options: DistillOptions, reserved: int) -> Cache:
        hardware, folder = self.recovery.hardware, Path(options.cache or self.recovery.folder / "cache").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        room = (shutil.disk_usage(folder).free / 2 - reserved) / hardware.team.size
        return Cache(folder, self.judge.fingerprint, hardware.dtype, int(room))
