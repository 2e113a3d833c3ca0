"""The only hooks. A tap reads or replaces what enters or leaves a module that the structure names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from transformers.utils import ModelOutput


@dataclass(frozen=True)
class Site:
    module: str  # relative to the tapped module; "" is that module itself
    side: Literal["input", "output", "attention"]  # the last is an attention module's second output


Tap = Callable[[Tensor], Tensor | None]  # a returned tensor replaces the activation


@contextmanager
def tap(root: nn.Module, taps: Mapping[Site, Tap]) -> Iterator[None]:
    """Call each function with the activation at its site, while the context is open."""
    with ExitStack() as stack:
        for site, function in taps.items():
            module = root.get_submodule(site.module)
            if site.side == "input":
                stack.enter_context(module.register_forward_pre_hook(_on_first(function, position=0)))
            elif site.side == "output":
                stack.enter_context(module.register_forward_hook(_on_first(function, position=1)))
            else:
                stack.enter_context(module.register_forward_hook(_on_second(function)))
        yield


@contextmanager
def record(root: nn.Module, *sites: Site) -> Iterator[dict[Site, Tensor]]:
    """A dictionary that holds the latest activation at each site."""
    seen: dict[Site, Tensor] = {}

    def keeper(site: Site) -> Tap:
        return lambda activation: seen.__setitem__(site, activation)

    with tap(root, {site: keeper(site) for site in sites}):
        yield seen


class _Reached(Exception):
    pass


def intercept(module: nn.Module, run: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Start `run`, stop it where it first calls `module`, and return that call's arguments."""
    calls = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        run()
    return calls[0]


@contextmanager
def bypass(blocks: nn.Module, output: Tensor | None = None) -> Iterator[list[tuple[tuple[Any, ...], dict[str, Any]]]]:
    """Skip a list of blocks: each passes its input on, or gives `output`. Yields the arguments of their calls."""
    skipped, stand_in = dict(blocks.named_children()), _StandIn(output)
    try:
        for name in skipped:
            setattr(blocks, name, stand_in)
        yield stand_in.calls
    finally:
        for name, block in skipped.items():
            setattr(blocks, name, block)


class _StandIn(nn.Module):
    def __init__(self, output: Tensor | None) -> None:
        super().__init__()
        self.output = output
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        self.calls.append((args, kwargs))
        return args[0] if self.output is None else self.output


def _on_first(function: Tap, position: int) -> Callable[..., Any]:
    def hook(_: nn.Module, *inputs_and_output: Any) -> Any:
        value = inputs_and_output[position]
        if isinstance(value, Tensor):
            return function(value)
        if not (isinstance(value, tuple | list | ModelOutput) and value and isinstance(value[0], Tensor)):
            return None
        changed = function(value[0])
        return None if changed is None else (changed, *value[1:])

    return hook


def _on_second(function: Tap) -> Callable[..., None]:
    def hook(_: nn.Module, __: Any, output: tuple[Tensor, Tensor]) -> None:
        function(output[1])

    return hook
