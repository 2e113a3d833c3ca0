"""The supported architectures, by transformers' `model_type`."""

from paredown.errors import ParedownError
from paredown.families.llama import LLAMA
from paredown.structure import Family

FAMILIES: dict[str, Family] = {"llama": LLAMA}


def family_of(model_type: str | None, name: str) -> Family:
    if model_type not in FAMILIES:
        raise ParedownError(
            f"{name} has the model type {model_type!r}, which paredown does not support. "
            f"Supported families: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
