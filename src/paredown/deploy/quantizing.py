"""Writes a model in the formats of torchao, bitsandbytes and compressed-tensors."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, GenerationConfig, TorchAoConfig

from paredown.checkpoint.configs import QUANTIZERS, SPARSITY
from paredown.checkpoint.saving import Saved, Writer, save_companions
from paredown.checkpoint.source import Source, checksum
from paredown.deploy.rounding import Method, Rounded, matrices, row_lengths, to_four_bits, to_sparse
from paredown.errors import ParedownError, require_packages
from paredown.hardware import Hardware
from paredown.tasks import Batch

Rounds = Callable[[list[str], Method], Iterator[dict[str, Rounded]]]  # of some layers, block by block
_GROUPS = 128, 64, 32


def check_quantizable(source: Source, kind: str) -> None:
    require_packages(kind, QUANTIZERS[kind], "accelerate")
    if source.opaque or not source.is_stock:
        reason = "is a classifier that paredown knows only as a whole" if source.opaque else "is no stock model"
        raise ParedownError(f"{source.name} {reason}, so it cannot be quantized. Export it to onnx or pt2.")
    if kind != "nf4" and not isinstance(source.skeleton.get_submodule(matrices(source.structure)[0]), nn.Linear):
        raise ParedownError(
            f"{QUANTIZERS[kind]} does not know the layers of {source.name}. Use nf4, or export to gguf."
        )
    if kind == "int8" and (loose := [name for name in source.structure.weights if "." not in name]):
        raise ParedownError(
            f"torchao cannot load a model with a parameter outside its modules, as {source.name} has in {loose[0]}. "
            "Use w4a16 or nf4."
        )
    if not _layers(source, kind):
        raise ParedownError(f"nf4 needs widths that are multiples of 64, and {source.name} has none. Use int8.")


def sparsify(source: Source, sparsity: str | float, rounds: Rounds, writer: Writer) -> Saved:
    for tensors, rounded in _by_group(
        source, rounds(matrices(source.structure), partial(to_sparse, sparsity=sparsity))
    ):
        writer.add(tensors | {f"{name}.weight": each.weight.to(source.dtype) for name, each in rounded.items()})
    setattr(config := copy.deepcopy(source.structure.config), SPARSITY, sparsity)
    return writer.finish(config, source)


def pack_four_bits(source: Source, rounds: Rounds, writer: Writer) -> Saved:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    group, layers = _group(source), _layers(source, "w4a16")
    for tensors, rounded in _by_group(
        source, rounds(layers, partial(to_four_bits, group=group, sparse=bool(source.sparsity)))
    ):
        for name, each in rounded.items():
            assert each.scales is not None
            scales, dense = each.scales.cpu().repeat_interleave(group, 1), tensors.pop(f"{name}.weight")
            levels = (each.weight.cpu() / scales).round().to(torch.int8).contiguous()
            tensors[f"{name}.weight_packed"] = pack_to_int32(levels, 4)
            tensors[f"{name}.weight_shape"] = torch.tensor(dense.shape)
            tensors[f"{name}.weight_scale"] = each.scales.to(dense)
            writer.checksums[f"{name}.weight"] = checksum(levels.to(dense) * scales.to(dense))  # after a reload
        writer.add(tensors)
    arguments = QuantizationArgs(num_bits=4, type="int", symmetric=True, strategy="group", group_size=group)
    settings = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=arguments, format="pack-quantized")},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=_others(source, layers),
    )
    config = copy.deepcopy(source.structure.config)
    config.quantization_config = settings.model_dump(mode="json")
    if not source.task.generates:  # or only `forward` would unpack it, and not drawing or `get_image_features`
        config.quantization_config["dequantize"] = True
    return writer.finish(config, source)


@torch.no_grad()
def quantize_on_loading(source: Source, kind: str, folder: Path, batch: Batch, hardware: Hardware) -> Saved:
    """transformers quantizes each tensor as it reads it from the `source`, which must be in its own layout."""
    skipped, given = _others(source, _layers(source, kind)), {"device_map": hardware.device, "dtype": source.dtype}
    if kind == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        settings: Any = TorchAoConfig(Int8WeightOnlyConfig(), modules_to_not_convert=skipped)
    else:
        four = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": hardware.dtype}
        settings = BitsAndBytesConfig(
            load_in_4bit=True, llm_int8_skip_modules=skipped, **{f"bnb_4bit_{k}": v for k, v in four.items()}
        )
    model = source.structure.kind.from_pretrained(
        source.weight_files()[0].parent, quantization_config=settings, **given
    )
    model.generation_config = GenerationConfig()  # the source's may fail transformers' check, and is written apart
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    save_companions(source, folder)
    before, model = source.task.features(model, batch).float(), None
    model = source.structure.kind.from_pretrained(folder, **given)
    if not (source.task.features(model, batch) - before).norm() <= 1e-3 * before.norm():
        raise ParedownError("The quantized model gives other outputs after a reload, so it was not delivered.")
    return Saved(Source(folder), model)


def _by_group(
    source: Source, blocks: Iterator[Mapping[str, Rounded]]
) -> Iterator[tuple[dict[str, Tensor], Mapping[str, Rounded]]]:
    for names in source.structure.groups():
        yield source.read(names), next(blocks) if source.structure.weights[names[0]].tower else {}
    next(blocks, None)


def _layers(source: Source, kind: str) -> list[str]:
    """Those whose shapes the format's kernels take."""
    steps = (1, _group(source)) if kind == "w4a16" else (32, 64) if kind == "nf4" else (1, 1)
    shapes = {name: source.structure.tensor_shape(f"{name}.weight") for name in matrices(source.structure)}
    return [name for name, (outputs, inputs) in shapes.items() if not (outputs % steps[0] or inputs % steps[1])]


def _group(source: Source) -> int:
    """The largest that divides every row of the main tower."""
    rows = row_lengths(source.structure)
    if not (groups := [group for group in _GROUPS if not any(row % group for row in rows)]):
        raise ParedownError(
            f"w4a16 needs widths that are multiples of 32, and {source.name} has {sorted(rows)}. Use int8."
        )
    return groups[0]


def _others(source: Source, layers: list[str]) -> list[str]:
    """Heads, aligners and image tokenizers are among them."""
    return [n for n, module in source.skeleton.named_modules() if isinstance(module, nn.Linear) and n not in layers]
