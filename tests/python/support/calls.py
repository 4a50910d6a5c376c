"""Making, varying and comparing the sample calls of every operator."""

import ctypes
import mmap
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.samples import PRIVATE, PUBLIC, calls_of_size, copy_of

each_operator = pytest.mark.parametrize("name", PUBLIC)
private_ones_too = pytest.mark.parametrize("name", PUBLIC + PRIVATE)
each_writer = pytest.mark.parametrize(
    "name",
    [
        name
        for name in PUBLIC + PRIVATE
        if getattr(torch.ops.opsmith, name).default._schema.is_mutable
    ],
)
SMALL, LARGE = 5, 3000
LIBC = ctypes.CDLL(None)


def sample(name):
    return calls_of_size(SMALL)[name]


def is_float(t):
    return t.is_floating_point() or t.is_complex()


def written_by(call):
    """The names of the given arguments that the schema marks as written."""
    marked = [each.name for each in call.operator._schema.arguments if each.is_write]
    return [key for key in marked if key != "handle" and tensors_in(call.arguments.get(key))]


def results_of(call, arguments):
    """Its results, and then the arguments that it has written."""
    results = tensors_in(call.operator(**arguments))
    return results + tensors_in([arguments[key] for key in written_by(call)])


def keys_of(call, wanted):
    """The names of the arguments with some tensor that is wanted and is not empty."""
    return [
        key
        for key, value in call.arguments.items()
        if key != "handle" and any(t.numel() and wanted(t) for t in tensors_in(value))
    ]


def changed(call, key, change):
    """A copy of the arguments, with the tensors of one of them changed."""
    arguments = copy_of(call.arguments)
    return {**arguments, key: tree_map_only(torch.Tensor, change, arguments[key])}


def guarded(t):
    """A copy that ends at an unreadable page, and so is aligned only to its elements."""
    if t.numel() == 0:
        return t.clone()
    usable = -t.nbytes % mmap.PAGESIZE + t.nbytes
    memory = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    assert LIBC.mprotect(ctypes.c_void_p(memory.data_ptr() + usable), mmap.PAGESIZE, 0) == 0
    flat = memory[usable - t.nbytes : usable].view(t.dtype)
    return flat.as_strided(t.shape, torch.empty_like(t).stride()).copy_(t)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def effects(operator, arguments):
    """Its results, and then its arguments as it leaves them."""
    return tensors_in(operator(**arguments)) + tensors_in(arguments)


def outcome(call):
    return effects(call.operator, copy_of(call.arguments))


def assert_same(actual, expected, what=""):
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=0,
        equal_nan=True,
        check_dtype=False,
        msg=f"{what}: {{}}".format,
    )


def variants(call, change, wanted=lambda t: True):
    """The call's arguments, with each tensor argument changed in turn."""
    for key, value in call.arguments.items():
        if key != "handle" and any(map(wanted, tensors_in(value))):
            arguments = copy_of(call.arguments, guarded)
            yield key, {**arguments, key: tree_map_only(torch.Tensor, change, arguments[key])}


def attempt(call, arguments):
    """Its effects, or None after a refusal that names the operator and has changed nothing."""
    before = copy_of(arguments)
    try:
        return effects(call.operator, arguments)
    except RuntimeError as error:
        message = str(error)
    assert re.match(r"[\w ]+: \S+ \S", message), message
    assert_same(tensors_in(arguments), tensors_in(before), message)
    return None
