"""Holds Ctrl-C back while the tracer has changed things that it must change back."""

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from husk._base.libraries import is_helper, is_users


class Interrupts:
    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self._is_paused = is_paused
        self._handler: Any = None
        self._is_held = self._is_pending = False
        #: Whether the traced function is running.
        self.is_inside = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """An interrupt of the user's own code acts at once, and any other at the next `deliver`."""
        self._handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(self._handler):
            yield
            return
        signal.signal(signal.SIGINT, self._receive)
        self._is_held = True
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._receive:
                signal.signal(signal.SIGINT, self._handler)
            self._is_held = False
            self.deliver()

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self._handler(signal.SIGINT, None)

    def _receive(self, number: int, frame: types.FrameType | None) -> None:
        file = frame.f_code.co_filename if frame else ""
        is_theirs = is_users(file) or (is_helper(file) and file != contextlib.__file__)
        if not self._is_held or (self.is_inside and is_theirs and not self._is_paused()):
            self._handler(number, frame)
        else:
            self._is_pending = True
