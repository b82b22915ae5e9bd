"""Seeded programs of arithmetic, views and writes around quantized products, with gradients.

They reach the passes that fuse, share, reorder and repeat ops.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import husk
from support import FORMATS

COUNT, WIDTH = int(os.environ.get("HUSK_MODELS", "12")), 256

# Every variable is a matrix with the same number of rows, and `WIDTH` columns.
EXPRESSIONS = (
    "F.linear({a}, w)",
    "F.linear({a}, v, bias)",
    "F.linear({a}[None], w)[0] + {b}",
    "F.silu(F.linear({a}, v)) * {b}",
    "F.linear({a}, w) * gain",
    "({a} @ low) @ low.T",
    "{a} + {b}",
    "{a} - 0.5 * {b}",
    "{a} * {b}.sigmoid()",
    "{a} / ({b}.square() + 1)",
    "{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1) * gain",
    "F.gelu({a})",
    "{a}.tanh()",
    "{a}.softmax(-1) * 9",
    "F.log_softmax({a}, 1) / 5",
    "F.layer_norm({a}, [256], gain, eps=0.1)",
    "F.dropout({a}, 0.25)",
    "torch.cat([-{a}[:, 128:], {b}[:, :128]], -1)",
    "torch.cat({a}.chunk(4, 1)[::-1], 1)",
    "{a}.view(-1, 4, 64).transpose(1, 2).reshape(-1, 256) if {a}.is_contiguous() else {a}",
    "{a}.t().contiguous().t()",
    "{a}.flip(0)",
    "{a}[:]",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.sum(0, keepdim=True).expand_as({b}) / {b}.shape[0]",
    "({a} * 1).add_({b})",
    "checkpoint(lambda t: F.linear(F.gelu(t), w).tanh() * {b}, {a}, use_reentrant=False)",
)
STATEMENTS = ("{a}.mul_(0.5)", "{a}[:, :64].add_({b}[:, 64:128].clone())", "{a}[0] = 1.0")


def make_source(chooser):
    names, lines = ["x"], []
    for number in range(chooser.randint(3, 12)):
        operands = {"a": chooser.choice(names[-3:]), "b": chooser.choice(names)}
        if number and chooser.random() < 0.12:
            lines.append(chooser.choice(STATEMENTS).format(**operands))
        else:
            choices = EXPRESSIONS[:4] if number == 0 else EXPRESSIONS
            lines.append(f"v{number} = " + chooser.choice(choices).format(**operands))
            names.append(f"v{number}")
    lines.append(f"return {names[-1]}, {chooser.choice(names[1:])}")
    return "def fn(x):\n" + "".join(f"    {line}\n" for line in lines)


def observe(function, rows, parameters, trains, used):
    """The input afterwards, the results and the gradients. Or the kind of error."""
    torch.manual_seed(rows)
    given = torch.randn(rows, WIDTH, requires_grad=trains)
    x = given * 1
    try:
        results = function(x)
        seen = [x, *results]
        losses = [(r * torch.randn(r.shape)).sum() for r in results[used] if r.requires_grad]
        if losses:
            seen += torch.autograd.grad(losses, [given, *parameters], allow_unused=True)
    except RuntimeError as error:
        assert not isinstance(error, husk.CompileError), error
        return None
    return [tensor if tensor is None else tensor.detach() for tensor in seen]


@pytest.mark.filterwarnings("ignore::husk.HuskWarning")
@pytest.mark.parametrize("seed", range(COUNT))
def test_jit_matches_eager(seed):
    chooser = random.Random(seed)
    source, trains = make_source(chooser), seed % 3 > 0
    scope = {"torch": torch, "F": F, "checkpoint": checkpoint}
    for name in "wv":
        scope[name] = FORMATS[chooser.choice(list(FORMATS))](torch.randn(WIDTH, WIDTH) / 16)
    parameters = {"bias": torch.randn(WIDTH), "gain": torch.rand(WIDTH) + 0.5}
    parameters["low"] = torch.randn(WIDTH, 4) / 8
    scope |= {name: tensor.requires_grad_(trains) for name, tensor in parameters.items()}
    exec(source, scope)

    fast, used = husk.jit(scope["fn"]), chooser.choice([slice(0, 1), slice(1, 2), slice(0, 2)])
    for rows in (3, 3, 5, 9):
        with torch.set_grad_enabled(trains):
            expected = observe(scope["fn"], rows, parameters.values(), trains, used)
            if expected is None:
                return  # Eager has overwritten what its own backward pass needs.
            actual = observe(fast, rows, parameters.values(), trains, used)
        assert actual is not None, source
        for found, wanted in zip(actual, expected, strict=True):
            assert (found is None) == (wanted is None), source
            if wanted is not None:
                assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 1e-3, source
