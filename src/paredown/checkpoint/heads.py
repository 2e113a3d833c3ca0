"""`finetune --new-head`: one of our own architectures, started from a stock ViT or BLIP."""

import copy
from collections.abc import Callable
from typing import Any

from paredown.checkpoint.segmenter import window_processor
from paredown.checkpoint.source import Source
from paredown.checkpoint.students import seeded
from paredown.data.image_files import read_classes
from paredown.errors import ParedownError
from paredown.models import BlipForImagePairs, BlipPairConfig, Segmenter, SegmenterConfig
from paredown.options import FinetuneOptions

_DECODER_LAYERS = 2
_CLASSIFIERS_OWN = {"model_type", "architectures", "id2label", "label2id", "_name_or_path"}  # keys of its config
_NO_CLASS = {"unlabelled", "unlabeled", "void", "ignore"}
_Start = tuple[Callable[[], Any], dict[str, str], Any]  # makes the model; its modules by the source's; its processor


def with_new_head(source: Source, options: FinetuneOptions) -> Source:
    if source.structure.uneven:
        raise ParedownError(f"{source.name} is uneven, and cannot take a new head. Add the head first, and then prune.")
    make, modules, processor = _segmenter(source, options) if options.new_head == "segmenter" else _pair(source)
    with seeded(options.seed):
        model = make().to(source.dtype).eval()
    names = {
        name: ours + name.removeprefix(theirs)
        for name in source.structure.weights
        for theirs, ours in modules.items()
        if name.startswith(theirs)
    }
    taken = {names[name]: tensor for name, tensor in source.read(names).items()}
    new = model.load_state_dict(taken, strict=False).missing_keys
    model.name_or_path = source.location
    started = Source(model, source.given_tokenizer, processor)
    started.name, started.new = source.name, set(new)
    return started


def _segmenter(source: Source, options: FinetuneOptions) -> _Start:
    encoder = source.structure.config
    if encoder.model_type not in ("vit", "deit"):
        raise ParedownError(f"--new-head segmenter starts from a ViT or a DeiT, and {source.name} is neither.")
    if not options.classes:
        raise ParedownError("--new-head segmenter needs the classes of the masks' numbers. Add --classes FILE.")
    names, ignored = [each[0] for each in read_classes(options.classes)], options.ignore_label
    if ignored is None:
        ignored = next((number for number, name in enumerate(names) if name.lower() in _NO_CLASS), None)
    names = [name for number, name in enumerate(names) if number != ignored]
    settings = {key: value for key, value in encoder.to_dict().items() if key not in _CLASSIFIERS_OWN}
    config = SegmenterConfig(
        encoder_config=settings,
        decoder_config=settings | {"num_hidden_layers": _DECODER_LAYERS},
        distilled=encoder.model_type == "deit",
        ignore_label=ignored,
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
    )
    processor = window_processor(source.processor.image_mean, source.processor.image_std)
    return lambda: Segmenter(config), {f"{encoder.model_type}.": "encoder."}, processor


def _pair(source: Source) -> _Start:
    stock = source.structure.config
    if stock.model_type != "blip":
        raise ParedownError(f"--new-head pair starts from a BLIP, and {source.name} is none.")
    config = BlipPairConfig(
        text_config=copy.deepcopy(stock.text_config), vision_config=copy.deepcopy(stock.vision_config)
    )
    text = source.structure.family.towers[1].blocks.removesuffix("encoder.layer")
    modules = {"vision_model.": "vision_model.", text: "text_encoder."}
    return lambda: BlipForImagePairs(config), modules, source.processor
