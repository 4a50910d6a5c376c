"""Lets Python's signal handlers run while a rank waits in C++, so that Ctrl-C reaches it."""

import functools
import itertools
import threading
from collections.abc import Iterator

from opsmith._ops.library import library

_thread = threading.local()


def _watch() -> Iterator[bool]:
    """Each step runs the pending handlers, and says whether one raised.

    A function would not do: Python runs the handlers on entering it, outside any `try`, and an
    exception cannot cross PyTorch's stable ABI. A generator resumes inside its `try`.
    """
    raised = False
    while True:
        try:
            while True:
                answer, raised = raised, False
                yield answer
        except GeneratorExit:
            return
        except BaseException as error:
            _thread.caught, raised = error, True


def raise_caught() -> None:
    """Raises what a handler raised during this thread's last wait, if one did."""
    if (caught := vars(_thread).pop("caught", None)) is not None:
        raise caught from None


# A second signal can end a generator while it handles the first, and then a new one takes over.
_step = functools.partial(next, itertools.chain.from_iterable(iter(_watch, None)))
_step()
library.define("_run_signal_handlers() -> bool")
library.impl("_run_signal_handlers", _step, "CompositeExplicitAutograd")
