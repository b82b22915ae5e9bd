"""Run the corpus through a tool and compare every call with eager PyTorch.

Tools: eager, compile:BACKEND, compile-breaks:BACKEND, export, trace, call:MODULE.FUNCTION.

Verdicts, decided by the first call of a case that deviates:
  ok       every call matches eager, including the type and message of exceptions
  refused  the tool raised where eager did not, or raised another type of exception
  WRONG    any other difference

After the calls that a case lists, its last call is repeated with rescaled floating-point
data, which exposes inputs that were frozen into constants. With --require-replay, that
repeated call must not enter the Python code of the case's function; if it does, the verdict
is `reran`. Cases that raise in eager are exempt.
"""

import argparse
import contextlib
import functools
import importlib
import json
import logging
import sys
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import torch._dynamo
from snapshot import Facts, Recorder, differences, rescale, type_name

Function = Callable[..., Any]
MakeArgs = Callable[[], tuple[Any, ...]]
Case = Callable[[], tuple[Any, ...]]
Tool = Callable[[Function, MakeArgs], Function]
Verdict = Literal["ok", "reran", "refused", "WRONG"]

VERDICTS: tuple[Verdict, ...] = ("ok", "reran", "refused", "WRONG")
REPEAT_FACTOR = -0.5


@dataclass(frozen=True)
class Call:
    """What one call did."""

    facts: Facts
    error_type: str | None = None
    error_message: str = ""
    ran_python: bool = False


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    call: int | None = None
    details: list[str] = field(default_factory=list)


class Wrapper(torch.nn.Module):
    def __init__(self, fn: Function) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: Any) -> Any:
        return self.fn(*args)


def eager(fn: Function, make_example: MakeArgs) -> Function:
    return fn


def export(fn: Function, make_example: MakeArgs) -> Function:
    return torch.export.export(Wrapper(fn), make_example(), strict=False).module()


def trace(fn: Function, make_example: MakeArgs) -> Function:
    return torch.jit.trace(fn, make_example(), check_trace=False, strict=False)


def resolve_tool(name: str) -> Tool:
    simple: dict[str, Tool] = {"eager": eager, "export": export, "trace": trace}
    if name in simple:
        return simple[name]
    kind, _, target = name.partition(":")
    if kind in ("compile", "compile-breaks") and target:
        if target not in torch.compiler.list_backends(exclude_tags=()):
            raise ValueError(f"unknown backend {target!r}")
        return lambda fn, _: torch.compile(fn, backend=target, fullgraph=kind == "compile")
    if kind == "call" and "." in target:
        module, _, attribute = target.rpartition(".")
        function = getattr(importlib.import_module(module), attribute)
        return lambda fn, _: function(fn)
    raise ValueError(f"unknown tool {name!r}")


def discover(directory: Path, keyword: str = "") -> dict[str, Case]:
    """Import the modules in `directory` that define cases, and return the matching ones."""
    sys.path.insert(0, str(directory))
    cases = {}
    for path in sorted(directory.glob("*.py")):
        if not any(line.startswith("def case_") for line in path.read_text().splitlines()):
            continue
        for name, value in vars(importlib.import_module(path.stem)).items():
            if name.startswith("case_") and value.__module__ == path.stem:
                cases[f"{path.stem}.{name.removeprefix('case_')}"] = value
    return {name: case for name, case in cases.items() if keyword in name}


@contextlib.contextmanager
def entries_into(fn: Function) -> Iterator[list[str]]:
    """Collect the calls of `fn`'s own Python code, or of a module's forward."""
    code = (type(fn).forward if isinstance(fn, torch.nn.Module) else fn).__code__
    entries: list[str] = []

    def note(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is code:
            entries.append(code.co_name)

    sys.setprofile(note)
    try:
        yield entries
    finally:
        sys.setprofile(None)


def observe(case: Case, tool: Tool) -> Iterator[Call]:
    """Instantiate `case` afresh and make its calls against one compiled function."""
    fn, *makers = case()
    compiled = functools.cache(lambda: tool(fn, makers[0]))
    for index, make_args in enumerate([*makers, makers[-1]]):
        try:
            compiled()
            args = make_args()
        except Exception as error:
            yield Call({}, type_name(type(error)), str(error))
            continue
        if index == len(makers):
            rescale(args, REPEAT_FACTOR)
        state = {"args": args} | ({"module": fn} if isinstance(fn, torch.nn.Module) else {})
        recorder = Recorder(state)
        try:
            with (
                entries_into(fn) if index == len(makers) else contextlib.nullcontext([]) as entries
            ):
                result = compiled()(*args)
        except Exception as error:
            yield Call(recorder.snapshot(state), type_name(type(error)), str(error))
        else:
            yield Call(recorder.snapshot({"result": result} | state), ran_python=bool(entries))


def compare(expected: Call, actual: Call) -> tuple[Verdict, list[str]]:
    if actual.error_type not in (None, expected.error_type):
        return "refused", [f"{actual.error_type}: {actual.error_message}"]
    if actual.error_type != expected.error_type:
        return "WRONG", [f"returned instead of {expected.error_type}: {expected.error_message}"]
    if actual.error_message != expected.error_message:
        return "WRONG", [
            f"message: expected {expected.error_message!r}, got {actual.error_message!r}"
        ]
    # A tool that raises eager's exception while it is being built never got arguments.
    found = differences(expected.facts, actual.facts) if actual.facts else []
    return "WRONG" if found else "ok", found


def judge(case: Case, oracle: list[Call], tool: Tool, require_replay: bool) -> Result:
    torch._dynamo.reset()
    for number, (expected, actual) in enumerate(
        zip(oracle, observe(case, tool), strict=True), start=1
    ):
        verdict, details = compare(expected, actual)
        if verdict != "ok":
            return Result(verdict, number, details)
        if require_replay and actual.ran_python:
            return Result("reran", number, ["the repeated call ran the function's Python again"])
    return Result("ok")


def run(
    cases: dict[str, Case], tool: Tool, require_replay: bool = False
) -> Iterator[tuple[str, Result]]:
    # All oracles come first, so that nothing a tool leaves behind can affect them.
    oracles = {name: list(observe(case, eager)) for name, case in cases.items()}
    for name, oracle in oracles.items():
        for call in oracle:
            if not call.facts or (call.error_type and not name.endswith("_raises")):
                raise RuntimeError(
                    f"{name} fails in eager: {call.error_type}: {call.error_message}"
                )
    for name, case in cases.items():
        yield name, judge(case, oracles[name], tool, require_replay)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tool", required=True, metavar="NAME")
    parser.add_argument(
        "-k", default="", metavar="SUBSTRING", help="only cases whose name has this"
    )
    parser.add_argument("--dir", type=Path, default=Path(__file__).parent, help="folder of cases")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every verdict here")
    parser.add_argument("--require-replay", action="store_true", help="see above")
    options = parser.parse_args(argv)

    cases = discover(options.dir.resolve(), options.k)
    if not cases:
        parser.error("no case selected")
    try:
        tool = resolve_tool(options.tool)
    except (ValueError, ImportError, AttributeError) as error:
        parser.error(str(error))

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    results = {}
    for name, result in run(cases, tool, options.require_replay):
        results[name] = result
        if result.verdict != "ok":
            summary = " ".join(result.details[0].split())[:200]
            print(f"{result.verdict:7} {name} (call {result.call}): {summary}", flush=True)

    tally = Counter(result.verdict for result in results.values())
    counts = {verdict: tally[verdict] for verdict in VERDICTS}
    print(
        f"{options.tool}: {len(results)} cases, " + ", ".join(f"{n} {v}" for v, n in counts.items())
    )
    if options.json:
        report = {
            "tool": options.tool,
            "torch": torch.__version__,
            "counts": counts,
            "cases": {name: asdict(result) for name, result in results.items()},
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0 if counts["ok"] == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
