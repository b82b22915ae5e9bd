"""Seeded programs of views, in-place writes and attributes, over calls whose sizes change."""

import os
import random

import pytest
import run
import subclasses as sc
import torch
from inputs import instance, randn

COUNT = int(os.environ.get("HUSK_PROGRAMS", "40"))

# Every variable is a matrix with the same number of rows, and four columns.
EXPRESSIONS = (
    "{a} + {b}",
    "{a}.sin()",
    "{a}.clone()",
    "{a}.detach()",
    "{a}[:]",
    "{a}.contiguous()",
    "{a}.t().contiguous().t()",
    "{a}.reshape(-1).view({a}.shape[0], 4)",
    "{a}.mean(0, keepdim=True).expand_as({b}) * 1",
    "torch.cat([{a}[1:], {a}[:1]])",
    "{a}[index]",
    "{a} / len({b})",
    "{a} * getattr({b}, 'gain', 2.0)",
    "getattr({a}, 'peer', {b})",
    "sc.Box({a})",
    "getattr({a}, 'payload', {a})",
    "{a}.mul_(0.5)",
    "{a} if {b}.shape[0] % 2 else {b}",
    "state.get('kept', {a})",
)
STATEMENTS = (
    "{a}.add_({b}.clone())",
    "{a}[0] = 1.0",
    "{a}[:, 1:3].neg_()",
    "{a}[index] = {b}.clone()",
    "{a}.gain = 3.0",
    "{a}.peer = {b}",
    "vars({a}).pop('peer', None)",
    "state['kept'] = {a}",
    "state['rows'] = {a}.shape[0] + 1",
)
INPUTS = (
    lambda rows: randn(rows, 4),
    lambda rows: randn(4, rows, variant=1).t(),
    lambda rows: sc.Box(randn(rows, 4, variant=2)),
    lambda rows: instance(sc.Bare, rows, 4, gain=5.0),
)


def make_case(seed):
    chooser, names, lines = random.Random(seed), ["x", "y"], []
    for number in range(chooser.randint(3, 10)):
        operands = {"a": chooser.choice(names), "b": chooser.choice(names)}
        if chooser.random() < 0.4:
            lines.append(chooser.choice(STATEMENTS).format(**operands))
        else:
            lines.append(f"v{number} = " + chooser.choice(EXPRESSIONS).format(**operands))
            names.append(f"v{number}")
    lines.append(f"return {names[-1]}, {chooser.choice(names)}")
    source = "def fn(x, y, index, state):\n" + "".join(f"    {line}\n" for line in lines)
    first, second, is_aliased = *chooser.choices(INPUTS, k=2), chooser.random() < 0.2

    def make_args(rows, shift=0):
        x = first(rows)
        return x, x[:] if is_aliased else second(rows), torch.arange(rows).flip(0) + shift, {}

    def case():
        scope = {"torch": torch, "sc": sc}
        exec(source, scope)
        # The fourth call has an index that is out of range.
        sizes = [(3, 0), (5, 0), (7, 0), (7, 1), (1, 0), (9, 0)]
        return scope["fn"], *(lambda size=size: make_args(*size) for size in sizes)

    return case, source


@pytest.mark.filterwarnings("ignore::husk.HuskWarning")
@pytest.mark.parametrize("seed", range(COUNT))
def test_jit_matches_eager(seed):
    case, source = make_case(seed)
    oracle = list(run.observe(case, run.eager))
    result = run.judge(case, oracle, run.resolve_tool("call:husk.jit"), require_replay=False)
    assert result == run.Result("ok"), source
