"""BlockCopyOperation."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from opsmith._kv_cache import block_copy
from opsmith.cases.case import DTYPES, Case, MismatchError, SkippedError, check_limits, require

_CACHES = (("float16", "nd"), ("bf16", "nd"), ("int8", "nd"), ("float16", "fractal_nz"))
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


def prepare(case: Case) -> Callable[[], None]:
    case.check_reserved_bytes()
    require(case.chip in ("910b", "310p"), "C", "INVALID_PARAM", "the chip does not have it")
    case.check_inputs(5)
    keys, values, sources, destinations, ends = case.inputs
    indices = {spec[:2] for spec in case.inputs[2:]}
    supported = keys[:2] == values[:2] and keys[:2] in _CACHES and indices == {("int32", "nd")}
    require(supported, "I", "INVALID_TENSOR_INI_MATCH", "unsupported dtypes or formats")
    old = case.chip == "310p"
    require(not old or keys.dtype != "bf16", "I", "INVALID_TENSOR_DTYPE", "310P has no bf16")
    require(keys.shape == values.shape, "I", "INVALID_TENSOR_DIM", "the caches differ in shape")
    axes = [len(spec.shape) for spec in (keys, sources, destinations)]
    require(axes == [4, 1, 1], "I", "INVALID_TENSOR_DIM_NUM", "caches are 4-D, and indices 1-D")
    require(ends.shape == sources.shape, "I", "INVALID_TENSOR_DIM", "cumSum is shaped like src")
    most = max(sources.shape + destinations.shape)
    require(most <= keys.shape[0], "I", "INVALID_TENSOR_DIM", "more indices than blocks")
    nz = keys.format == "fractal_nz"
    require(old or not nz, "S", "INVALID_TENSOR_FORMAT", "910B has no fractal_nz caches")
    if old:
        require(keys.dtype == "float16", "S", "INVALID_TENSOR_DTYPE", "310P has only float16")
        run = keys.shape[2] if nz else math.prod(keys.shape[1:])
        aligned = run % 16 == 0 and (not nz or keys.shape[3] == 16)
        require(aligned, "S", "INVALID_TENSOR_DIM", "310P needs multiples of 16")
    return functools.partial(_execute, case)


def _indices(blocks: int, sources: int, destinations: int) -> list[Tensor]:
    if destinations == blocks:
        raise SkippedError("every block would be a destination, which leaves none to be a source")
    order = torch.randperm(blocks, dtype=torch.int32)
    chosen = order[destinations:][torch.randint(blocks - destinations, (sources,))]
    # With more sources than destinations, some have none.
    cuts = torch.randperm(max(destinations, sources) - 1)[: sources - 1] + 1
    ends = torch.cat([cuts.sort().values, torch.tensor([destinations])]).clamp(max=destinations)
    return [chosen, order[:destinations].clone(), ends.int()]


def _execute(case: Case) -> None:
    check_limits(case.inputs)
    spec, blocks = case.inputs[0], case.inputs[0].shape[0]
    indices = _indices(blocks, case.inputs[2].shape[0], case.inputs[3].shape[0])
    sources, destinations, ends = before = [each.clone() for each in indices]

    # Always random bits, since a file's range may give only zeros. The blocks are overlapping
    # windows of one short sequence, so the expected caches need no memory.
    word = next(dtype for dtype in _WORDS if spec.bytes // blocks % dtype.itemsize == 0)
    words = spec.bytes // blocks // word.itemsize
    bits = torch.empty(words + 2 * blocks, dtype=word).random_(torch.iinfo(word).min, None)
    originals = bits.as_strided((2, blocks, words), (blocks, 1, 1))
    caches = [each.clone(memory_format=torch.contiguous_format) for each in originals]
    keys, values = (cache.view(-1).view(DTYPES[spec.dtype]).view(spec.shape) for cache in caches)
    block_copy(keys, values, *indices)

    origins = torch.arange(blocks, dtype=torch.int32)
    origins[destinations] = sources.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
    step = max((4 << 20) // (words * word.itemsize), 1)
    for name, cache, original in zip(("key", "value"), caches, originals, strict=True):
        for first in range(0, blocks, step):
            actual, expected = cache[first : first + step], original[origins[first : first + step]]
            if not torch.equal(actual, expected):
                block = first + int((actual != expected).any(1).nonzero()[0])
                raise MismatchError(f"{name} block {block} is not a copy of {int(origins[block])}")
    if not all(map(torch.equal, indices, before)):
        raise MismatchError("the indices were changed")
