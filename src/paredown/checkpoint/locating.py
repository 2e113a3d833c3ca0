"""Finds the model behind a name: in a folder or on the hub, and perhaps as an adapter on a base."""

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from paredown.checkpoint.companions import COMPANIONS, CONFIG, companions, matching
from paredown.checkpoint.fetching import NotFound, Repository
from paredown.checkpoint.settings import read_json
from paredown.checkpoint.shards import ADAPTER_ENTRIES, ENTRIES, weight_files
from paredown.data.reading import public_name
from paredown.errors import ParedownError

ADAPTER_CONFIG, BASE = "adapter_config.json", "base_model_name_or_path"


@dataclass(frozen=True)
class Place:
    """A folder with a model's files. Of those on the hub, it has only the config until others are asked for."""

    name: str
    folder: Path
    repository: Repository | None = None
    base: "Place | None" = None  # of an adapter

    def weight_files(self) -> list[Path]:
        entries = ADAPTER_ENTRIES if self.base else ENTRIES
        if self.repository:
            self.repository.fetch_weights(entries)
        return weight_files(self.folder, self.name, entries)

    def companions(self) -> Path:
        for place in filter(None, (self, self.base)):
            if place.repository:
                place.repository.fetch(COMPANIONS)
        return companions(self.base.folder, self.name, self.folder) if self.base else companions(self.folder, self.name)


def folder_of(location: str) -> str:
    """A model's config or weights stand for their folder."""
    path = Path(location).expanduser()
    own = path.name in (CONFIG, ADAPTER_CONFIG, *ENTRIES, *ADAPTER_ENTRIES) or re.search(r"-\d+-of-\d+\.", path.name)
    if own and path.is_file() and any(path.with_name(name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
        return str(Path(location).parent)
    return location


def locate(location: str, any_folder: bool = False) -> Place:
    """It must hold a model, unless `any_folder` will do for the sake of its other files."""
    place = _place(location)
    if any_folder and (not (place.folder / ADAPTER_CONFIG).is_file() or matching(place.folder, ENTRIES)):
        return place
    if not _is_adapter(place):
        return place
    return Place(place.name, place.folder, place.repository, _base_of(place))


def _place(location: str, revision: str | None = None, local: bool = True) -> Place:
    path, name = Path(location).expanduser(), public_name(location)
    if location.lower().endswith(".gguf"):
        raise _gguf(name)
    if local and location and path.is_dir():
        return Place(name, path)
    if not location or (local and path.exists()) or path.is_absolute() or location.startswith((".", "~")):
        raise NotFound(f"The model {name} is not a folder. Give the folder with config.json, or a hub name.")
    repository = Repository.open(location, revision, (CONFIG, ADAPTER_CONFIG))
    return Place(name, repository.folder, repository)


def _is_adapter(place: Place) -> bool:
    """It raises if the place holds neither an adapter nor a model."""
    files = {file.name for file in place.folder.glob("*")} | (place.repository.files if place.repository else set())
    whole = bool(files.intersection(ENTRIES))
    if whole and ADAPTER_CONFIG in files and files.intersection(ADAPTER_ENTRIES):
        raise ParedownError(
            f"{place.name} holds both a whole model and an adapter, which may or may not be merged into it already. "
            "Give a folder with only one of them; from the hub: hf download NAME --exclude 'adapter_*' --local-dir DIR"
        )
    if not whole and ADAPTER_CONFIG in files:
        return True
    if not whole and any(file.lower().endswith(".gguf") for file in files):
        raise _gguf(place.name)
    if not (place.folder / CONFIG).is_file():
        steps = [int(found[1]) for file in files if (found := re.fullmatch(r"checkpoint-(\d+)(/.*)?", file))]
        fix = f"one of its checkpoints, such as checkpoint-{max(steps)}" if steps else "a model in transformers' format"
        raise ParedownError(f"{place.name} has no config.json. Give {fix}.")
    return False


def _base_of(adapter: Place) -> Place:
    """An adapter from the hub cannot name a folder on this machine."""
    settings = read_json(adapter.folder / ADAPTER_CONFIG, adapter.name)
    location, local = str(settings.get(BASE) or ""), not adapter.repository
    if local and location and not Path(location).exists() and (adapter.folder / location).is_dir():
        location = str(adapter.folder / location)
    fix = f"In its {ADAPTER_CONFIG}, set {BASE} to the folder or hub name of the whole model that it was trained on."
    try:
        base = _place(location, str(settings.get("revision") or "") or None, local)
    except NotFound as error:
        shown = PureWindowsPath(location).name if "\\" in location else public_name(location)
        shown += f" at the revision {settings['revision']}" if settings.get("revision") else ""
        lacks = f"its base {shown} cannot be found" if location else "names no base"
        raise ParedownError(f"{adapter.name} is an adapter, and {lacks}. {fix}") from error
    if _is_adapter(base):
        raise ParedownError(f"The base of the adapter {adapter.name} is an adapter too. {fix}")
    return base


def _gguf(name: str) -> ParedownError:
    return ParedownError(
        f"{name} is in llama.cpp's GGUF format, which paredown writes but does not read. Give the model that it was "
        "converted from."
    )
