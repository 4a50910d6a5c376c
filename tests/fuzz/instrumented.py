"""Gives libFuzzer the coverage of some of opsmith's modules."""

import gc
from types import FunctionType

import atheris


def instrument(package):
    # One by one, because Atheris's import hook does nothing under an editable install's loader.
    for function in gc.get_objects():
        if type(function) is FunctionType and (function.__module__ or "").startswith(
            package.__name__
        ):
            atheris.instrument_func(function)
