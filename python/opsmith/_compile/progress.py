"""Says what a long compilation is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A terminal's line is redrawn and then erased. A log's lines stay, so it gets far fewer.
_PATIENCE_ON_A_TERMINAL, _PATIENCE_IN_A_LOG = 2, 15


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function to call with each new stage. Nothing is shown for the first seconds."""
    stages, done, start = ["starting"], threading.Event(), time.monotonic()
    redraws = sys.stderr is not None and sys.stderr.isatty()

    def show() -> None:
        if done.wait(_PATIENCE_ON_A_TERMINAL if redraws else _PATIENCE_IN_A_LOG):
            return
        while not done.is_set():
            line = f"opsmith: {stages[-1]} ({time.monotonic() - start:.0f} s)"
            print(
                f"\r{line}\x1b[K" if redraws else f"{line}\n", end="", file=sys.stderr, flush=True
            )
            done.wait(0.5 if redraws else _PATIENCE_IN_A_LOG)
        if redraws:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
