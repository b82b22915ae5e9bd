"""Finds the line of the user's code that is running."""

import sys
import types

from husk._base.libraries import is_helper, is_users

Place = tuple[str, int]


def find_frame(boundary: types.FrameType | None = None) -> types.FrameType | None:
    """The user's innermost frame, among those that `boundary` has called."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame is not boundary:
        if is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


def find_place(boundary: types.FrameType | None = None) -> Place | None:
    frame = find_frame(boundary)
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else None


def is_called_by_user() -> bool:
    """Whether the function that asks was called by the user's code itself."""
    return is_users(sys._getframe(2).f_code.co_filename)


def is_called_for_user() -> bool:
    """The same, or by Python's own library on that code's behalf."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and is_helper(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(frame and is_users(frame.f_code.co_filename))


def spell(place: Place) -> str:
    return f"{place[0]}:{place[1]}"
