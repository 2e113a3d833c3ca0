"""Exports graphs to ONNX or with torch.export, and runs each saved file against its source."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from paredown.deploy.graphs import Graph, Tensors
from paredown.errors import ParedownError, first_line

_TOLERANCE = 2e-3  # of an output's norm


@torch.no_grad()
def export_graph(graph: Graph, file: Path) -> dict[str, Any]:
    """The file's ending says how. Returns what was done, and its largest relative `error`."""
    expected = [graph.module(**example) for example in graph.examples]
    error, ways = 0.0, [{"fused": True}, {"fused": False}] if file.suffix == ".onnx" else [{}]
    for way in ways:  # a fusion may not hold for padded rows, or for an unusual shape
        try:
            with _hushed():
                run = _to_onnx(graph, file, **way) if way else _to_pt2(graph, file)
                error = max(map(_error, map(run, graph.examples), expected))
        except Exception as failure:  # tracers and runtimes share no base class of errors
            if way is ways[-1]:
                raise ParedownError(f"{file.name} could not be exported: {first_line(failure)}.") from failure
            continue
        if error <= _TOLERANCE:
            return way | {"error": error, "inputs": list(graph.examples[0]), "outputs": list(expected[0])}
    raise ParedownError(f"{file.name} differs from its source by {error:.1%} in its runtime, so it was not delivered.")


def _settings(graph: Graph) -> dict[str, Any]:
    return {"dynamic_shapes": {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name, axes in graph.axes.items()}}


def _to_onnx(graph: Graph, file: Path, fused: bool) -> Callable[[Tensors], Tensors]:
    import onnxruntime
    from transformers.exporters import OnnxConfig, OnnxExporter

    config = OnnxConfig(ort_fusions="cpu" if fused else None, **_settings(graph))
    with _matching_quickly():
        program = OnnxExporter().export_program(graph.module, dict(graph.examples[0]), config)[0]
    for node in program.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    OnnxExporter.save_program(program, file)
    del program
    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> Tensors:
        found = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        return {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), found, strict=True)}

    return run


def _matching_quickly() -> AbstractContextManager[Any]:
    """To try a pattern of several outputs at a node, onnxscript lists all nodes, even where its operation is another.

    That makes an export quadratic in the depth.
    """
    from onnxscript.rewriter.pattern import MatchResult, SimplePatternMatcher

    match = SimplePatternMatcher.match

    def guarded(self: Any, model: Any, graph: Any, node: Any, **options: Any) -> Any:
        wanted = self.pattern.output_nodes[0].op_identifier()
        if wanted and wanted[1] != node.op_type:
            return MatchResult().fail("another operation")
        return match(self, model, graph, node, **options)

    return patch.object(SimplePatternMatcher, "match", guarded)


def _to_pt2(graph: Graph, file: Path) -> Callable[[Tensors], Tensors]:
    from transformers.exporters import DynamoConfig, DynamoExporter

    config = DynamoConfig(**_settings(graph))
    program = DynamoExporter().export_program(graph.module, dict(graph.examples[0]), config)[0]
    for part in (each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, file)
    del program
    module = torch.export.load(file).module()
    return lambda inputs: module(**inputs)


def _error(found: Tensors, expected: Tensors) -> float:
    errors = torch.stack([(found[name] - right).norm() / (right.norm() + 1e-9) for name, right in expected.items()])
    return errors.nan_to_num(torch.inf).max().item()


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporters tell of their own insides, partly on stdout."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
