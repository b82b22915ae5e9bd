"""A size that has become symbolic behaves as an int does."""

import math
import numbers
import os
import random

import pytest
import torch

import husk
from support import retraces

BINARY = "+ - * // // % % / & | ^".split()  # noqa: SIM905
UNARY = ["-{}", "abs({})", "round({})", "int({})", "math.floor({})", "math.ceil({})", "({}) ** 2"]
UNARY += [
    "round({}, -1)",
    "max({}, 3)",
    "min({}, -1)",
    "divmod({}, -3)[1]",
    "({} > 2)",
    "int({}) >> 1",
]


def draw(generator, depth):
    if not depth:
        return generator.choice(["n", "n", "n", "(n - 9)", "2", "3", "-2", "-3", "0.1"])
    if generator.random() < 0.3:
        return "(" + generator.choice(UNARY).format(draw(generator, depth - 1)) + ")"
    right = draw(generator, generator.randrange(depth))
    return f"({draw(generator, depth - 1)} {generator.choice(BINARY)} {right})"


def attempt(function, size):
    try:
        return function(torch.zeros(size, dtype=torch.float64)).item()
    except (ArithmeticError, TypeError) as error:
        return type(error)


def assert_like_eager(expression, sizes=range(2, 12)):
    names = {"math": math, "numbers": numbers, "torch": torch}
    exec(f"def function(x):\n n = x.shape[0]\n return x.sum() + ({expression})", names)
    fast = husk.jit(names["function"])
    for size in sizes:
        assert attempt(fast, size) == pytest.approx(attempt(names["function"], size)), (
            expression,
            size,
        )


@pytest.mark.parametrize(
    "expression",
    [
        "n // 2 // -2",
        "int(n * 0.1 * 3 * 10)",
        "round(n / 2)",
        "isinstance(n, numbers.Integral)",
        "(type(x) is torch.Tensor) + (type(n) is int)",
    ],
)
def test_expressions(expression):
    assert_like_eager(expression)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HUSK_PROGRAMS", "12"))))
def test_random_expressions(seed):
    assert_like_eager(draw(random.Random(seed), 3))


def test_the_usual_arithmetic_stays_symbolic():
    with retraces() as messages:
        assert_like_eager("(n + 3) // 4 * 4 + (n - 20) % 3 + n**2 + 7 // n + n / 2")
    assert len(messages) == 1
