"""`--push-to-hub`."""

from pathlib import Path

from huggingface_hub import HfApi

from paredown.checkpoint.delivery import RECORD
from paredown.errors import ParedownError, first_line
from paredown.options import ServingOptions

_WEIGHTS = ["model*.safetensors*", "pytorch_model*.bin*"]  # older ones would be loaded in place of the new


def check_repository(options: ServingOptions) -> None:
    """Before any work, and again before the upload: an existing repository keeps its visibility."""
    api, name = HfApi(), str(options.push_to_hub)
    try:
        owner = api.whoami()["name"]
        name = name if "/" in name else f"{owner}/{name}"
        found = api.model_info(name) if api.repo_exists(name) else None
    except Exception as error:  # the hub's clients share no base class of errors
        raise ParedownError(
            f"--push-to-hub cannot reach the hub as you: {first_line(error)}. Run: hf auth login"
        ) from error
    if found and not (found.private or options.public):
        raise ParedownError(f"The repository {name} exists, and is public. Add --public, or name another.")
    if found and not options.overwrite and any(file.rfilename != ".gitattributes" for file in found.siblings or ()):
        raise ParedownError(f"The repository {name} already holds files. Add --overwrite, or name another.")


def push(folder: Path, options: ServingOptions) -> None:
    """The report and its record stay here: they may show held-out or generated samples."""
    check_repository(options)
    api, name = HfApi(), str(options.push_to_hub)
    try:
        repository = api.create_repo(name, private=not options.public, exist_ok=True).repo_id
        api.upload_folder(
            repo_id=repository, folder_path=folder, ignore_patterns=["report.html", RECORD], delete_patterns=_WEIGHTS
        )
    except Exception as error:
        raise ParedownError(f"{folder} is complete, but its upload to {name} failed: {first_line(error)}.") from error
