"""Lets a trace stand only if all that it has called in C is pure, recorded or guarded."""

import functools
import logging
import os
import re
import types
import warnings
from typing import Any

import torch

from husk._base.libraries import is_helper
from husk._base.objects import is_a
from husk._trace import purity
from husk._trace.bytecode import is_given_a_list
from husk._trace.purity import Verdict
from husk._trace.scope import is_watched
from husk._trace.tensors import is_index_vector
from husk._trace.values import Values

#: Raising in the place of these would leave a lock held, or a file open.
_CLEANUPS = ("__exit__", "release", "close")
#: These take locks, and ask for the thread, only to protect their own work.
_SELF_CONTAINED = ("functools", "reprlib", "dataclasses")
_THREADING = re.compile(r"RLock\.|_thread\.get_ident")
_SETTINGS = (bool, int, float, str, torch.dtype, type(None))
_TORCH = os.path.dirname(torch.__file__) + os.sep
#: The parts of PyTorch that pass its settings and its state on to the user.
_TORCH_API = tuple(_TORCH + part for part in ("__init__.py", "cuda", "accelerator", "random.py"))
_ENVIRON: Any = type(os.environ)


class EffectWatcher:
    def __init__(self, values: Values) -> None:
        self._values, self._recorder = values, values.recorder
        #: Python code that reads state which no snapshot has, or that has an effect without C.
        self._handlers = {
            _ENVIRON.__getitem__.__code__: self._read_environment,
            _ENVIRON.__iter__.__code__: self._read_environment,
            _ENVIRON.__len__.__code__: self._read_environment,
            logging.Logger.isEnabledFor.__code__: self._read_level,
            logging.Logger.getEffectiveLevel.__code__: self._read_level,
            warnings._showwarnmsg.__code__: self._show_warning,  # type: ignore[attr-defined]
        }

    def on_code(self, frame: types.FrameType) -> bool:
        """Returns whether this is code that it watches."""
        handler = self._handlers.get(frame.f_code)
        if handler and self._recorder.is_recording and self._is_the_programs(frame):
            handler(frame)
        return handler is not None

    def on_builtin(self, frame: types.FrameType, function: Any) -> bool:
        """Returns whether further calls of `function` by this code are of no interest."""
        code, recorder = frame.f_code, self._recorder
        is_api = code.co_filename.startswith(_TORCH_API)
        if recorder.refusal or not (is_api or is_watched(code) or is_helper(code.co_filename)):
            return True
        verdict, is_warning = purity.judge(function), function is warnings.warn
        if verdict is Verdict.PURE and not is_warning:
            return True
        if frame.f_globals.get("__name__") in _SELF_CONTAINED and _THREADING.match(
            purity.describe(function)
        ):
            return True
        if is_api and not str(purity.describe(function)).startswith(
            ("torch", "_Cuda", "Generator")
        ):
            return True  # Such as the lock around CUDA's start.
        if not (recorder.is_recording and self._is_the_programs(frame)):
            return False

        if is_warning:
            self._values.scope.probe("the filters of warnings", _read_filters)
        elif verdict is Verdict.SETTING:
            self._guard_setting(function)
        elif verdict is Verdict.READS_VALUES:
            recorder.refuse(f"Tensor.{function.__name__} reads the values of a tensor into Python")
        elif verdict is Verdict.READS_INTEGERS:
            self._refuse_if_given_integers(frame, function.__name__)
            return False
        else:
            reason = f"the program calls {purity.describe(function)}, which a replay would not"
            recorder.note_effect(reason, stops=function.__name__ not in _CLEANUPS)
        return True

    def _is_the_programs(self, frame: types.FrameType | None) -> bool:
        """Whether the call is made for the program, and not for PyTorch or an import."""
        caller = frame
        while caller and (
            is_helper(caller.f_code.co_filename) or caller.f_code.co_filename.startswith(_TORCH_API)
        ):
            caller = caller.f_back
        return bool(caller and is_watched(caller.f_code)) and not self._recorder.is_aside(frame)

    def _guard_setting(self, getter: Any) -> None:
        try:
            is_setting = type(getter()) in _SETTINGS
        except (TypeError, RuntimeError):
            return  # It takes arguments, and tells about those.
        if is_setting:
            self._values.scope.probe(f"what {purity.describe(getter)} gives", getter)

    def _refuse_if_given_integers(self, frame: types.FrameType, name: str) -> None:
        """A profile function does not see arguments, so any such tensor near the call counts."""
        if name == "tensor_split" and is_given_a_list(frame.f_code, frame.f_lasti):
            return
        near = list(frame.f_locals.values())
        with self._recorder.unwatched():
            if name == "tensor_split":
                near += [node.value for node in self._values.snapshot.nodes]
            is_given = any(is_a(value, torch.Tensor) and is_index_vector(value) for value in near)
        if is_given or (name == "tensor_split" and self._recorder.has_index_vectors):
            self._recorder.refuse(f"{name} reads the values of a tensor to find its sizes")

    def _read_environment(self, frame: types.FrameType) -> None:
        environment, key = frame.f_locals["self"], frame.f_locals.get("key")
        if frame.f_code.co_name != "__getitem__":
            self._values.scope.probe("the environment", environment._data.copy)
        elif type(key) in (str, bytes):
            read = functools.partial(environment._data.get, environment.encodekey(key))
            self._values.scope.probe(f"the environment variable {key!r}", read)

    def _read_level(self, frame: types.FrameType) -> None:
        logger, level = frame.f_locals["self"], frame.f_locals.get("level")
        read = logger.getEffectiveLevel
        if level is not None:
            read = functools.partial(logging.Logger.isEnabledFor, logger, level)
        self._values.scope.probe(f"the level {level or ''} of the logger {logger.name!r}", read)

    def _show_warning(self, frame: types.FrameType) -> None:
        # Python has already noted it as shown, so it must not be cut off.
        self._recorder.note_effect(
            "the program shows a warning, which a replay would not", stops=False
        )


def _read_filters() -> object:
    """`catch_warnings` makes a new list, and lets each warning be shown once more."""
    return id(warnings.filters), warnings.filters, tuple(warnings.filters)
