"""Which GPU a program is compiled for."""

import dataclasses
import re
from collections.abc import Collection

import torch

from husk._base.schema import Cause, Obstacle
from husk._driver.options import Options
from husk.errors import HuskError

_OLDEST = 80


def apply_target(target: str, options: Options) -> Options:
    """`options`, with what `husk.export`'s `target` says."""
    if target == "cpu":
        return options
    named = re.fullmatch(r"cuda(?::sm_(\d{2,3})[af]?)?", target) if type(target) is str else None
    if not named:
        raise HuskError(
            f"unknown target {target!r}; the targets are 'cpu', and 'cuda:sm_80' or a later "
            "architecture"
        )
    capability = int(named[1] or _OLDEST)
    if capability < _OLDEST:
        raise HuskError(f"the CUDA kernels need sm_{_OLDEST} or later, not sm_{capability}")
    return dataclasses.replace(options, gpu=f"sm_{capability}", moves_to_gpu=True)


def apply_devices(
    gpus: Collection[torch.device], options: Options
) -> tuple[Options, Obstacle | None]:
    """`options` for a trace that has used `gpus`, and why they get no kernels, if they don't."""
    if not gpus:
        return options, None
    options = dataclasses.replace(options, moves_to_gpu=False)
    without_kernels = dataclasses.replace(options, optimizes=False)
    if torch.version.hip:
        return without_kernels, Obstacle(cause=Cause.FOREIGN_GPU)
    if options.gpu or not torch.cuda.is_available():  # Fake tensors need no GPU.
        return options, None
    # PTX for one architecture runs on all later ones.
    oldest = min(gpus, key=torch.cuda.get_device_capability)
    major, minor = torch.cuda.get_device_capability(oldest)
    capability = f"sm_{major}{minor}"
    if 10 * major + minor < _OLDEST:
        return without_kernels, Obstacle(cause=Cause.OLD_GPU, detail=f"{oldest} is {capability}")
    return dataclasses.replace(options, gpu=capability), None
