"""Shortens a model to its first layers, so that each kind of layer is tried at little cost."""

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

_COUNT = re.compile(r"layers?$|depth$|blocks$")
_INDEX = re.compile(r"idx|index|_id$|layer_num")


class Layers:
    def __init__(self, model: Any, run: Callable[[], object]) -> None:
        """Only the layers that `run` calls count, which leaves out such as a tower for images."""
        settings = list(list_settings(model.config.to_dict()))
        counts = {value for key, value in settings if type(value) is int and _COUNT.search(key)}
        self._lists = [value for _, value in settings if type(value) is list]
        self._stacks: dict[str, nn.ModuleList] = {}
        for name, module in model.named_modules():
            is_inside = name.startswith(tuple(f"{outer}." for outer in self._stacks))
            if isinstance(module, nn.ModuleList) and len(module) in counts and not is_inside:
                self._stacks[name] = module
        self._drop_unused(run)
        self.count = max(map(len, self._stacks.values()), default=1)

    def _drop_unused(self, run: Callable[[], object]) -> None:
        if len(self._stacks) < 2:
            return
        used: set[nn.Module] = set()
        with contextlib.ExitStack() as hooks:
            for stack in filter(len, self._stacks.values()):
                hooks.enter_context(stack[0].register_forward_pre_hook(lambda m, _: used.add(m)))
            run()
        self._stacks = {name: own for name, own in self._stacks.items() if used.intersection(own)}

    def count_needed(self) -> int:
        """The fewest that have one of each kind. A second layer shows what the first has cached."""
        first: dict[Hashable, int] = {}
        for name, stack in self._stacks.items():
            for index, layer in enumerate(stack):
                listed = str([own[index] for own in self._lists if len(own) == len(stack)])
                first.setdefault((name, listed, _describe(layer)), index)
        return min(max([1, *first.values()]) + 1, self.count)

    @contextlib.contextmanager
    def shortened(self, count: int) -> Iterator[None]:
        whole = {stack: stack._modules for stack in self._stacks.values()}
        try:
            for stack, layers in whole.items():
                stack._modules = dict(itertools.islice(layers.items(), count))
            yield
        finally:
            for stack, layers in whole.items():
                stack._modules = layers

    def name(self, index: int) -> str:
        return " or ".join(
            f"{name}.{index}" for name, own in self._stacks.items() if index < len(own)
        )


def list_settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from list_settings(value) if isinstance(value, dict) else [(str(key), value)]


def _describe(layer: nn.Module) -> Hashable:
    """Floats are left out: they often vary with the depth, and seldom choose a way."""
    parts: list[Hashable] = [(type(p), p.shape) for p in layer.parameters()]
    for module in layer.modules():
        plain = (
            pair for pair in vars(module).items() if type(pair[1]) in (bool, int, str, type(None))
        )
        parts += [type(module), *(pair for pair in plain if not _INDEX.search(pair[0]))]
    return tuple(parts)
