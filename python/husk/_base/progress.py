"""Shows on a terminal that a long wait is no hang."""

import contextlib
import sys
import threading
from collections.abc import Iterator

DELAY = 2.0


@contextlib.contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    """A clock that appears after `DELAY` seconds, and leaves nothing behind."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield
        return
    from tqdm import tqdm

    is_done = threading.Event()

    def tick() -> None:
        while not is_done.wait(DELAY / 4):
            clock.update(0)

    ticker = threading.Thread(target=tick, daemon=True)
    layout = "{desc}: {elapsed}"
    with tqdm(
        desc=activity, bar_format=layout, delay=DELAY, miniters=0, mininterval=0, leave=False
    ) as clock:
        try:
            ticker.start()
            yield
        finally:
            is_done.set()
            ticker.join()
