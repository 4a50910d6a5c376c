"""Lets the core call Python functions, although no exception can cross PyTorch's stable ABI."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor

from opsmith._ops.library import library

_numbers = itertools.count()
_callbacks: "weakref.WeakValueDictionary[int, Callback]" = weakref.WeakValueDictionary()
_thread = threading.local()


class Callback:
    """For as long as it exists, the core can call the function by its `number`."""

    def __init__(self, function: Callable[[int, Tensor | None], Tensor]) -> None:
        self.function, self.number = function, next(_numbers)
        _callbacks[self.number] = self


def _call(number: int, argument: int, data: Tensor | None) -> Tensor | None:
    try:
        return _callbacks[number].function(argument, data)
    except BaseException as error:
        _thread.caught = error
        return None


@contextlib.contextmanager
def raising_from_callbacks() -> Iterator[None]:
    """What a callback raised takes the place of the core's error."""
    try:
        yield
    except RuntimeError:
        if (caught := vars(_thread).pop("caught", None)) is None:
            raise
        raise caught from None


library.define("_call_python(int number, int argument, Tensor? data) -> Tensor?")
library.impl("_call_python", _call, "CompositeExplicitAutograd")
