"""A costly vision tower that does not learn looks at each image only once."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from paredown.hardware import Hardware
from paredown.options import JobOptions
from paredown.progress import Advance
from paredown.shelf import Shelf
from paredown.tasks.sight import Sight, Views
from paredown.tasks.talks import Listener
from paredown.tuning import strip_attention

_COSTLY = 2e10  # operations of a vision tower on one image, from which that may be too much for a CPU


def remembers(eye: Listener, options: JobOptions, hardware: Hardware, fresh: bool) -> bool:
    """Whether the vision tower stays as pruning leaves it, so that it need look at each image only once."""
    if (asked := getattr(options, "train_vision", "auto")) != "auto" or fresh:
        return asked == "off"
    vision, text = (part.depth * part.block_count({}) for part in map(eye.structure.part, eye.structure.family.towers))
    looking, reading = 2 * vision * eye.image_patches, 2 * text * eye.text_length
    return hardware.is_cpu and looking > max(_COSTLY, reading)


@contextmanager
def sights(folder: Path, hardware: Hardware) -> Iterator[Callable[[], Sight]]:
    """Yields what makes one. Two of them get a part of the RAM, and half of the free disk."""
    ram, team = hardware.memory() // 8 if hardware.is_cpu else 2**31, hardware.team.local_size
    with closing(Shelf(ram, folder)) as shelf:
        yield lambda: Sight(shelf, (ram + shutil.disk_usage(folder).free // 2 // team) // 2)


def look(model: Any, sight: Sight, talks: Sequence[Any], hardware: Hardware, advance: Advance) -> None:
    """Ahead of training, whose first steps must take as long as the later ones."""
    with strip_attention(model):
        for talk in talks:
            if picture := not talk.draws and talk.eye.picture(talk):
                Views([picture], talk.eye, hardware, sight).states(model)
            advance(1)
