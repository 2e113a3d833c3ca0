"""`--push-to-hub`."""

from pathlib import Path

from huggingface_hub import HfApi

from paredown.checkpoint.delivery import RECORD
from paredown.errors import ParedownError, first_line


def check_repository(name: str, public: bool) -> None:
    """Before any work, and again before the upload: an existing repository keeps its visibility."""
    api = HfApi()
    try:
        owner = api.whoami()["name"]
        name = name if "/" in name else f"{owner}/{name}"
        exposed = not public and api.repo_exists(name) and not api.repo_info(name).private
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"--push-to-hub cannot reach the hub as you: {first_line(error)}. Run: hf auth login"
        ) from error
    if exposed:
        raise ParedownError(f"The repository {name} exists, and is public. Add --public, or name another.")


def push(folder: Path, name: str, public: bool) -> None:
    """The report and its record stay here: they may show held-out or generated samples."""
    check_repository(name, public)
    try:
        repository = (api := HfApi()).create_repo(name, private=not public, exist_ok=True).repo_id
        api.upload_folder(repo_id=repository, folder_path=folder, ignore_patterns=["report.html", RECORD])
    except Exception as error:
        raise ParedownError(f"{folder} is complete, but its upload to {name} failed: {first_line(error)}.") from error
