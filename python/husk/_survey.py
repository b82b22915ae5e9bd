"""Finds the regions of a function that runs in Python, for `husk.explain`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from husk._regions import Receiver, has_weights, is_quantized, unreceived
from husk._targets import list_arguments, make_target
from husk._trace.patches import TURN
from husk._trace.snapshot import Snapshot
from husk._trace.survey import undone


class Call(NamedTuple):
    #: Of the module, or of a product's weight.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Survey(Receiver):
    sees_traces = True

    def __init__(self, snapshot: Snapshot, model: object) -> None:
        self._snapshot, self._model = snapshot, model
        self.calls: dict[int, Call] = {}

    def _note(self, subject: object, function: Any, args: Any, kwargs: Any) -> None:
        node = self._snapshot.find(subject)
        name = node.path if node else type(subject).__name__
        self.calls.setdefault(id(subject), Call(name, function, args, kwargs))

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self._model or not has_weights(module):
            return module._call_impl(*args, **kwargs)
        self._note(module, module, args, kwargs)
        with unreceived():
            return module._call_impl(*args, **kwargs)

    def call_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._note(next(filter(is_quantized, (*args, *kwargs.values()))), function, args, kwargs)
        with unreceived():
            return function(*args, **kwargs)


def find_regions(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    """The first call of each. This runs `model`, and undoes all but its input and output."""
    target, arguments = make_target(model), list_arguments(model, args, kwargs)
    with TURN.taken() as is_taken:
        if not is_taken:
            return []
        with undone(arguments, target.name_arguments(arguments)) as snapshot:
            survey = _Survey(snapshot, model)
            with survey.receiving(has_products=True):
                target.run(arguments)
    return list(survey.calls.values())
