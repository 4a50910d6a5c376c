"""How much of the C heap is in use. Unlike the resident size, that shows the smallest leak."""

import ctypes


class _Statistics(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _Statistics


def heap_bytes():
    statistics = _mallinfo()
    return statistics.mapped + statistics.allocated
