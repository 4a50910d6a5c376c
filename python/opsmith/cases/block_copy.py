"""BlockCopyOperation: ATB's rules, and the copy that a case describes."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from opsmith._attention import block_copy
from opsmith.cases.case import (
    DTYPES,
    Case,
    MismatchError,
    SkippedError,
    Spec,
    check_limits,
    consistent,
    require,
)

_CACHES = (("float16", "nd"), ("bf16", "nd"), ("int8", "nd"), ("float16", "fractal_nz"))
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


def check(case: Case) -> None:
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


def prepare(case: Case) -> Callable[[], None]:
    consistent(len(case.inputs) == 5, "it takes 5 inputs")
    keys, values, sources, destinations, ends = case.inputs
    if not {keys.dtype, values.dtype} <= DTYPES.keys():
        raise SkippedError("a cache's dtype is undefined")
    if any(spec.dtype not in ("int32", "int64") for spec in case.inputs[2:]):
        raise SkippedError("block_copy takes int32 or int64 indices")
    consistent(keys.shape and keys.shape[:1] == values.shape[:1], "the caches differ in blocks")
    consistent(len(sources.shape) == len(destinations.shape) == 1, "indices are 1-D")
    consistent(ends.shape == sources.shape, "cumSum is shaped like src")
    consistent(destinations.shape <= keys.shape[:1], "there are more destinations than blocks")
    consistent(sources.bytes or not destinations.bytes, "the destinations have no source")
    return functools.partial(_execute, case)


def _indices(blocks: int, sources: int, destinations: int) -> list[Tensor]:
    if sources == 0:
        return [torch.empty(0, dtype=torch.int32)] * 3
    if destinations == blocks:
        raise SkippedError("every block would be a destination, which leaves none to be a source")
    order = torch.randperm(blocks, dtype=torch.int32)
    chosen = order[destinations:][torch.randint(blocks - destinations, (sources,))]
    # With more sources than destinations, some have none.
    cuts = torch.randperm(max(destinations, sources) - 1)[: sources - 1] + 1
    ends = torch.cat([cuts.sort().values, torch.tensor([destinations])]).clamp(max=destinations)
    return [chosen, order[:destinations].clone(), ends.int()]


def _random_blocks(spec: Spec) -> Tensor:
    """`[blocks, words]` of random bits, since a file's range may give only zeros.

    The blocks are overlapping windows of one short sequence, so they take next to no memory.
    """
    blocks, block_bytes = spec.shape[0], spec._replace(shape=spec.shape[1:]).bytes
    word = next(dtype for dtype in _WORDS if block_bytes % dtype.itemsize == 0)
    words = block_bytes // word.itemsize
    bits = torch.empty(words + blocks, dtype=word).random_(torch.iinfo(word).min, None)
    return bits.as_strided((blocks, words), (1, 1))


def _execute(case: Case) -> None:
    check_limits(case.inputs)
    specs, blocks = case.inputs[:2], case.inputs[0].shape[0]
    # Blocks that hold nothing still take room here, as their numbers.
    check_limits([Spec("int64", "nd", (blocks,))])
    sources, destinations, ends = before = _indices(
        blocks, case.inputs[2].shape[0], case.inputs[3].shape[0]
    )
    indices = [
        each.to(DTYPES[spec.dtype], copy=True)
        for each, spec in zip(before, case.inputs[2:], strict=True)
    ]
    originals = list(map(_random_blocks, specs))
    caches = [torch.empty(each.shape, dtype=each.dtype).copy_(each) for each in originals]
    keys, values = (
        cache.view(-1).view(DTYPES[spec.dtype]).view(spec.shape)
        for cache, spec in zip(caches, specs, strict=True)
    )
    block_copy(keys, values, *indices)

    origins = torch.arange(blocks, dtype=torch.int32)
    origins[destinations] = sources.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
    for name, cache, original in zip(("key", "value"), caches, originals, strict=True):
        step = (4 << 20) // max(cache.size(1) * cache.itemsize, 1) + 1
        for first in range(0, blocks, step):
            actual, expected = cache[first : first + step], original[origins[first : first + step]]
            if not torch.equal(actual, expected):
                block = first + int((actual != expected).any(1).nonzero()[0])
                raise MismatchError(f"{name} block {block} is not a copy of {int(origins[block])}")
    if not all(torch.equal(now.int(), then) for now, then in zip(indices, before, strict=True)):
        raise MismatchError("the indices were changed")
