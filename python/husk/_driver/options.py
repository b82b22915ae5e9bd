"""The options that `torch.compile`, `husk.export` and `husk.explain` take."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from husk.errors import HuskError

PRECISIONS = ("default", "exact", "fast")
GRADIENTS = ("compiled", "eager")


@dataclasses.dataclass(frozen=True)
class Options:
    precision: str = "default"
    cpu: str = "native"
    gradients: str = "compiled"
    # The rest is not among the user's `options`.
    #: The architecture of the GPU. Empty for that of the tensors.
    gpu: str = ""
    #: A table of schedules for its kernels. Empty for the compiler's own.
    tuning: str = dataclasses.field(default_factory=lambda: os.environ.get("HUSK_GPU_TUNING", ""))
    #: Whether what is traced on the CPU is to compute on that GPU.
    moves_to_gpu: bool = False
    #: Whether anything is done after desugaring.
    fuses: bool = True
    #: Whether the ops between the products may get kernels too, which fake tensors can't run.
    optimizes: bool = True
    #: Whether the program takes its packed weights, as a saved one does.
    freezes: bool = False
    #: Whether calls are replayed as CUDA graphs.
    captures: bool = False
    #: For a backward pass, the outputs that have got a gradient.
    tangents: tuple[int, ...] = ()

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> Self:
        known = ["precision", "cpu", "gradients"]
        for name, value in (options or {}).items():
            if name not in known:
                raise HuskError(f"unknown option {name!r}; the options are {_join(known)}")
            if not isinstance(value, str):
                raise HuskError(f"the option {name!r} takes a string, not {value!r}")
        parsed = cls(**(options or {}))
        if parsed.precision not in PRECISIONS:
            raise HuskError(
                f"unknown precision {parsed.precision!r}; the precisions are {_join(PRECISIONS)}"
            )
        if parsed.gradients not in GRADIENTS:
            raise HuskError(
                f"the option 'gradients' takes one of {_join(GRADIENTS)}, not {parsed.gradients!r}"
            )
        if ":" in parsed.cpu:
            raise HuskError(
                f"the option 'cpu' takes a processor of this machine's architecture, not "
                f"{parsed.cpu!r}; only husk-compile generates code for another"
            )
        return parsed

    def flags(self) -> list[str]:
        """The same options as husk-compile takes them."""
        flags = [f"--precision={self.precision}", f"--cpu={self.cpu}"]
        flags += [f"--gpu={self.gpu}"] * bool(self.gpu) + ["--move-to-gpu"] * self.moves_to_gpu
        flags += [f"--tuning={self.tuning}"] * bool(self.tuning)
        flags += [f"--tangents={number}" for number in self.tangents]
        flags += ["--fuse=false"] * (not self.fuses)
        return flags + ["--optimize=false"] * (not self.optimizes) + ["--freeze"] * self.freezes


def _join(names: list[str] | tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
