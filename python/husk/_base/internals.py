"""All of PyTorch's private names that Husk uses. A new release of torch is checked against this."""

import contextlib
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._C import DisableTorchFunction, DispatchKey
from torch._C import _DisableTorchDispatch as DisableTorchDispatch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from torch._dynamo.exc import SkipFrame
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import ConstantSource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import TensorVariable
    from torch._higher_order_ops.wrap import tag_activation_checkpoint
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.utils._sympy import functions as sympy_functions

# These load Dynamo or sympy, which takes seconds.
_LAZY = {
    "SkipFrame": "torch._dynamo.exc",
    "GuardBuilder": "torch._dynamo.guards",
    "ConstantSource": "torch._dynamo.source",
    "InstructionTranslator": "torch._dynamo.symbolic_convert",
    "TensorVariable": "torch._dynamo.variables",
    "tag_activation_checkpoint": "torch._higher_order_ops.wrap",
    "AsyncCollectiveTensor": "torch.distributed._functional_collectives",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "sympy_functions":
            return importlib.import_module("torch.utils._sympy.functions")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


_C: Any = torch._C
TensorBase = _C.TensorBase
#: The modules whose objects are PyTorch's compilers' own.
COMPILER_MODULES = ("torch._dynamo.", "torch._inductor.", "torch.fx.graph", "torch.fx.node")
#: They give the flags by which a composite, such as attention, chooses its operators.
BACKEND_FLAGS = [
    getattr(_C, f"_get_{name}_enabled")
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp", "cudnn", "mkldnn")
]

# Tensors.
set_conj = _C._set_conj
set_neg = _C._set_neg
neg_view = torch._neg_view
is_alias_of = _C._is_alias_of
storage_address = _C._storage_address
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
make_subclass = torch.Tensor._make_subclass
check = torch._check

# Dispatch.
disabled_torch_function = _C._disabled_torch_function_impl
disabled_torch_dispatch = _C._disabled_torch_dispatch_impl
has_kernel_for_key = _C._dispatch_has_kernel_for_dispatch_key
is_key_excluded = _C._dispatch_tls_is_dispatch_key_excluded
count_dispatch_modes = _C._len_torch_dispatch_stack
count_function_modes = _C._len_torch_function_stack
get_function_mode = _C._get_function_stack_at
is_torch_function_enabled = _C._is_torch_function_enabled
pop_function_mode_temporarily = torch.overrides._pop_mode_temporarily
disable_dispatch_modes = _python_dispatch._disable_current_modes

# Autograd.
get_sequence_number = _C._autograd._get_sequence_nr
get_graph_task = _C._current_graph_task_id
task_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
engine_run_backward = torch.autograd.graph._engine_run_backward
execution_engine = torch.autograd.Variable._execution_engine
get_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
hide_saved_tensor_hooks = _C._autograd._saved_tensors_hooks_set_tracing

get_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
get_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
is_view: Callable[[torch.Tensor], bool] = operator.methodcaller("_is_view")
identify_storage: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
get_schema: Callable[[OpOverload], torch.FunctionSchema] = operator.attrgetter("_schema")
get_original_module: Callable[[Any], Any] = operator.attrgetter("_orig_mod")


def get_fake_mode() -> Any:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)


def is_transformed() -> bool:
    """Whether forward AD or a functorch transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def find_dynamo() -> Any:
    """Its module, if anyone has loaded that."""
    return sys.modules.get("torch._dynamo")


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Makes `torch.compiler.is_exporting` and `is_compiling` say yes, as `torch.export` does."""
    flags: Any = torch.compiler
    if hasattr(flags, "_IS_EXPORTING"):  # Newer releases keep them for each thread.
        with flags._session_flags(flags._IS_EXPORTING, flags._IS_COMPILING):
            yield
        return
    before = flags._is_exporting_flag, flags._is_compiling_flag
    flags._is_exporting_flag = flags._is_compiling_flag = True
    try:
        yield
    finally:
        flags._is_exporting_flag, flags._is_compiling_flag = before


def abandon_cuda_pool(pool: Any) -> None:
    _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    _C._cuda_releasePool(torch.cuda.current_device(), pool)


def launch_idle_kernel() -> None:
    torch.cuda._sleep(1)


def get_script_source(script: Any) -> Any:
    """The function that `torch.jit.script` was given, or `None`."""
    return getattr(script, "_torchdynamo_inline", None)


def suggest_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)
