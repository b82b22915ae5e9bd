"""Puts a loaded state into a module."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from husk._files.encoding import PLAIN
from husk.errors import HuskError, HuskWarning


def assign(module: torch.nn.Module, loaded: Mapping[str, Any]) -> None:
    """A plain tensor with memory is overwritten, and any other is replaced. What was tied in the
    module stays tied, unless `loaded` has different tensors for it."""
    state = module.state_dict(keep_vars=True)
    tied = {id(state[name]): value for name, value in loaded.items() if name in state}
    problems = [f"the module has no {name}" for name in loaded if name not in state]
    new = {}
    for name, old in state.items():
        if name not in loaded and not (torch.is_tensor(old) and id(old) in tied):
            problems.append(f"the file has no {name}")
            continue
        value = new[name] = loaded[name] if name in loaded else tied[id(old)]
        if (
            torch.is_tensor(old)
            and not is_lazy(old)
            and (not torch.is_tensor(value) or value.shape != old.shape)
        ):
            found = list(value.shape) if torch.is_tensor(value) else type(value).__name__
            problems.append(f"{name} is {list(old.shape)} in the module and {found} in the file")
    if problems:
        more = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise HuskError(f"the state does not fit the module: {'; '.join(problems[:5])}{more}")

    placed: dict[tuple[int, object], Any] = {}
    for name, value in new.items():
        old = state[name]
        if is_lazy(old):
            old.materialize(value.shape)
        if torch.is_tensor(old):
            key = id(old), _identify(value)
            if key not in placed:
                is_first = _identify(tied[id(old)]) == key[1]
                placed[key] = _place(old, value, may_overwrite=is_first)
            value = placed[key]
        state[name] = value
    vars(state).update(getattr(loaded, "__dict__", {}))
    module.load_state_dict(state, assign=True)
    if empty := [name for name, buffer in module.named_buffers() if buffer.is_meta]:
        message = f"husk: no state holds {', '.join(empty)}, so that stays on the meta device"
        warnings.warn(message, HuskWarning, stacklevel=3)


def _identify(value: Any) -> object:
    """Equal for two views of the same elements, and for wrappers of such."""
    if type(value) in PLAIN:
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    inner = [held for held in vars(value).values() if torch.is_tensor(held)]
    return (type(value), *map(_identify, inner)) if inner else id(value)


def _place(old: torch.Tensor, value: torch.Tensor, may_overwrite: bool) -> torch.Tensor:
    if may_overwrite and type(old) in PLAIN and type(value) in PLAIN and not old.is_meta:
        with torch.no_grad():
            return old.copy_(value)
    if not isinstance(old, torch.nn.Parameter):
        return value
    if type(value) in PLAIN:
        old.requires_grad_(old.requires_grad and (value.is_floating_point() or value.is_complex()))
        return torch.nn.Parameter(value, old.requires_grad)
    # PyTorch gives the new parameter the old one's flag, and a quantized weight has no gradient.
    if type(old) is not type(value):
        old.requires_grad_(value.requires_grad)
    # `Parameter(value)` would call the subclass's `detach`, which may drop attributes.
    vars(value)["_is_param"] = True
    return value
