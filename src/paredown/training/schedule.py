"""How long a run lasts, and its learning rate meanwhile."""

import math
from dataclasses import dataclass

_QUARTERS = 4
_MOST_BETWEEN_VALIDATIONS = 500  # steps


@dataclass(frozen=True)
class Schedule:
    steps: int  # the most
    seconds: float | None = None  # the first steps' timing then says how many fit
    warm_up: int = 8  # steps
    clip: float = 1.0  # the largest norm of a gradient
    between: int = 1  # the fewest steps from one validation to the next, but for the last

    def learning_share(self, step: int, steps: int) -> float:
        """A linear warm-up, the peak until a quarter is done, then a cosine decay that stops just short of zero."""
        if step <= (held := self.held_until(steps)):
            return min(1.0, step / self.warm_up)
        return (1 + math.cos(math.pi * (step - held) / (steps + 1 - held))) / 2

    def held_until(self, steps: int) -> int:
        """Up to this step no rate depends on `steps`. So they can still be timed, and given later repeat the run."""
        return max(self.warm_up, steps // _QUARTERS)

    def validates(self, step: int, steps: int) -> bool:
        quarter = self.held_until(steps) < step <= steps - self.between // 2 and step % self._interval(steps) == 0
        return quarter or step % _MOST_BETWEEN_VALIDATIONS == 0

    def affordable(self, clock: list[float]) -> int:
        """Steps in all. `clock` has the seconds since the start: after the first validation, and after each step."""
        assert self.seconds is not None
        made = len(clock) - 1
        timed = made - made // 2  # the later half: the first steps are slow
        each, left = (clock[-1] - clock[-1 - timed]) / timed, self.seconds - clock[-1]
        left -= min(_QUARTERS, 1 + (made + left / each) // self.between) * clock[0]
        affordable = made + max(0, int(0.97 * left / each))
        if made <= self.warm_up:  # the first step alone may be far slower than the rest: it may compile
            return min(self.steps, max(affordable, made + (left > 0)))
        return min(self.steps, max(affordable, _QUARTERS * made))

    def _interval(self, steps: int) -> int:
        return max(self.between, math.ceil((steps + 1) / _QUARTERS))
