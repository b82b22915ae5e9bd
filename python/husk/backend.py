"""The `torch.compile` backend."""

import contextlib
import dataclasses
import functools
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from husk._base.internals import DisableTorchFunction, SkipFrame, tag_activation_checkpoint
from husk._base.libraries import is_users
from husk._base.objects import Key
from husk._calling.compiled import Compiled
from husk._driver.options import Options
from husk._frontend import dynamo
from husk._trace import Dynamic, FreeDims, Policy, Snapshot, Target
from husk._trace.patches import TRACE_LOCK, patched
from husk._trace.places import Place, spell
from husk.errors import HuskError, HuskWarning

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_NOWHERE = ("<torch.compile>", 0)


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's, whose inputs are still subclasses. Any `mode` is accepted,
    and those that use CUDA graphs under Inductor do so here.

    The work waits for the first call. That has the real tensors and the real grad mode, and an
    error there reaches the user as it is, where one here would come wrapped in Dynamo's.
    """
    try:
        parsed = Options.parse(options)
    except HuskError as error:
        return functools.partial(_raise, error)
    parsed = dataclasses.replace(parsed, captures=mode in ("reduce-overhead", "max-autotune"))

    place = next(filter(None, map(_find_place, graph.graph.nodes)), _NOWHERE)
    if frame := dynamo.find_frame():
        dynamo.guard_hooks(frame)
        if misread := dynamo.find_misreading(frame, graph):
            _decline(f"{spell(place)}: Dynamo may misread {misread}", frame.one_graph)

    inputs = graph.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value") for node in inputs]
    tensors = {
        position: free
        for position, example in enumerate(examples)
        if isinstance(example, torch.Tensor) and (free := _find_free_dims(example))
    }
    integers = {
        position: str(example.node.expr)
        for position, example in enumerate(examples)
        if isinstance(example, torch.SymInt) and not example.node.expr.is_number
    }

    target = Target(
        lambda arguments: graph(*arguments[: len(inputs)]),
        lambda arguments: [*(node.name for node in inputs), "the graph's constants"],
        place,
        lambda arguments: fx.Interpreter(graph).run(*arguments),
        _interpreting,
    )
    compiled = Compiled(target, _DynamosChoice(tensors, integers), parsed)
    constants = _find_constants(graph)
    return lambda *arguments: compiled([*arguments, constants])


def _decline(reason: str, needs_graph: bool) -> None:
    outcome = (
        "fullgraph=True keeps its reading" if needs_graph else "running through PyTorch instead"
    )
    warnings.warn(
        f"husk: {reason}; {outcome}. husk.jit compiles it exactly", HuskWarning, stacklevel=2
    )
    if not needs_graph:
        raise SkipFrame(reason)


class _DynamosChoice(Policy):
    """Leaves free what Dynamo has made symbolic, by its position among the arguments."""

    def __init__(self, tensors: dict[int, FreeDims], integers: dict[int, str]) -> None:
        self._tensors, self._integers = tensors, integers

    def choose(self, snapshot: Snapshot, is_large: bool) -> Dynamic:
        root = snapshot.root
        nodes = {root.children[Key("item", at)]: free for at, free in self._tensors.items()}
        # With `dynamic=True` it marks even weights, which a kernel needs to be fixed.
        return Dynamic(
            {n: free for n, free in nodes.items() if n.cls in (torch.Tensor, torch.nn.Parameter)},
            {(root, Key("item", at)): label for at, label in self._integers.items()},
        )


def _find_constants(graph: fx.GraphModule) -> list[Any]:
    """What the graph takes from its own module."""
    nodes = (node for node in graph.graph.nodes if node.op in ("get_attr", "call_module"))
    held = (operator.attrgetter(str(node.target))(graph) for node in nodes)
    return [value for value in held if not isinstance(value, fx.GraphModule)]


def _raise(error: HuskError, *arguments: Any) -> NoReturn:
    raise error


def _find_free_dims(example: torch.Tensor) -> FreeDims | None:
    def is_free(extent: Any) -> bool:
        return isinstance(extent, torch.SymInt) and not extent.node.expr.is_number

    with DisableTorchFunction():
        if example.layout != torch.strided or example.is_nested:
            return None
        sizes: Any = example.size()
        labels = {dim: str(size.node.expr) for dim, size in enumerate(sizes) if is_free(size)}
        return FreeDims(labels) if labels or any(map(is_free, example.stride())) else None


def _find_place(node: fx.Node) -> Place | None:
    frames = _FRAME.findall(node.stack_trace or "")
    frames = [frame for frame in frames if is_users(frame[0])] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else None


@contextlib.contextmanager
def _interpreting(move_to: Callable[[Place], None]) -> Iterator[None]:
    """Tells the tracer which of the user's lines each node came from, also in the graphs of an
    `autograd.Function`. The real `Interpreter.run` would start the thread of a progress bar."""
    original = fx.Interpreter.run

    def run(interpreter: fx.Interpreter, /, *arguments: Any, **options: Any) -> Any:
        if options or not TRACE_LOCK.is_mine:
            return original(interpreter, *arguments, **options)
        interpreter.env, interpreter.args_iter, result = {}, iter(arguments), None
        for node in interpreter.graph.nodes:
            if place := _find_place(node):
                move_to(place)
            result = interpreter.env[node] = _run_node(interpreter, node)
            for dead in interpreter.user_to_last_uses.get(node, ()):
                del interpreter.env[dead]
        return result

    with patched(fx.Interpreter, {"run": run}):
        yield


def _run_node(interpreter: fx.Interpreter, node: fx.Node) -> Any:
    if node.target is not tag_activation_checkpoint:
        return interpreter.run_node(node)
    # Dynamo's own checkpoint comes with dispatch modes that are meant for AOTAutograd.
    (body, *arguments), _ = interpreter.fetch_args_kwargs_from_env(node)
    return checkpoint(fx.Interpreter(body).run, *arguments, use_reentrant=False)
