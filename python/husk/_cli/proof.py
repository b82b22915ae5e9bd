"""Compares a file with its model, allowing for the rounding that the model itself magnifies."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch

import husk
from husk._cli.trials import Trial
from husk._cli.weights import Weights

#: The relative error of one operator in float32, at each precision.
_ROUNDING = {"exact": 1e-6, "default": 5e-5, "fast": 1e-2}
#: Errors below the first always pass. A trial whose median is above the second never does.
_HARMLESS, _HOPELESS = 2e-4, 0.3
#: How many times the effect of rounding passes, for most results and for the worst.
_USUAL, _WORST = 3, 30


@dataclasses.dataclass
class Difference:
    trial: Trial
    index: int
    error: float

    def __str__(self) -> str:
        label = self.trial.labels[min(self.index, len(self.trial.labels) - 1)]
        return f"for {label}, its result is off by {self.error:.2g} of the model's"


def find_difference(
    model: Any,
    weights: Weights,
    file: husk.LoadedProgram,
    trials: list[Trial],
    precision: str,
    depth: float,
) -> Difference | None:
    """The model has `depth` times the layers that it was tried with, whose rounding adds up."""
    harmless = _HARMLESS * math.sqrt(depth)
    for trial in trials:
        with weights.eagerly():
            expected = trial.expect()
        errors = _measure(trial.observe(file), expected)
        if max(errors) <= harmless:
            continue
        rounding = max(_ROUNDING[precision], torch.finfo(model.dtype).eps / 2)
        with weights.eagerly(), _rounding(model, rounding):
            noise = statistics.median(_measure(trial.expect(), expected))
        usual, worst = (max(harmless, noise * factor) for factor in (_USUAL, _WORST))
        usual = min(usual, _HOPELESS)
        # One result may be far off where a router has chosen between two equal experts.
        if not (statistics.median(errors) <= usual and max(errors) <= worst < math.inf):
            index = next((n for n, error in enumerate(errors) if not error <= usual), 0)
            return Difference(trial, index, errors[index])
    return None


def disagree(model: Any, weights: Weights, first: Trial, second: Trial) -> bool:
    """Whether two ways to run the model itself differ by more than rounding, or the first fails."""
    with weights.eagerly():
        expected = second.expect()
        try:
            errors = _measure(first.expect(), expected)
        except Exception:  # The model's own code may raise anything.
            return True
    return max(errors) > max(_HARMLESS, _WORST * torch.finfo(model.dtype).eps)


def _measure(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> list[float]:
    def measure(mine: torch.Tensor, theirs: torch.Tensor) -> float:
        mine, theirs = mine.double(), theirs.double()
        if mine.shape != theirs.shape or not mine.isfinite().equal(theirs.isfinite()):
            return math.inf
        # A model may mask a logit with the lowest float, which would hide all the others.
        kept = theirs.abs() < 1e30
        return float((mine - theirs)[kept].norm() / theirs[kept].norm().clamp(min=1e-30))

    return list(map(measure, actual, expected)) if len(actual) == len(expected) else [math.inf]


@contextlib.contextmanager
def _rounding(model: Any, error: float) -> Iterator[None]:
    """Disturbs the result of each module that has a weight."""
    generator = torch.Generator().manual_seed(0)

    def disturb(module: Any, inputs: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return output
        noise = torch.randn(output.shape, generator=generator)
        return (output * (1 + error * noise)).to(output.dtype)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if "weight" in module._parameters:
                stack.enter_context(module.register_forward_hook(disturb))
        yield
