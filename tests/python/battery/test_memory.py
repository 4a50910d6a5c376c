"""Every operator is right or refuses when a tensor's memory is not what its shape suggests."""

import contextlib
import itertools
import multiprocessing
import re
import resource
from pathlib import Path

import pytest
import torch

import opsmith
from support.calls import (
    assert_same,
    attempt,
    changed,
    each_writer,
    effects,
    is_float,
    keys_of,
    outcome,
    private_ones_too,
    results_of,
    sample,
    tensors_in,
    written_by,
)
from support.heap import heap_bytes
from support.samples import PUBLIC, calls_of_size, copy_of


def negated(t):
    """The same values, held as their negatives."""
    return torch._neg_view(-t) if t.dtype.is_signed else t


def conjugated(t):
    return t.conj().resolve_conj().conj()


@private_ones_too
@pytest.mark.parametrize(
    ("change", "wanted"),
    [(negated, lambda t: t.dtype.is_signed), (conjugated, torch.is_complex)],
    ids=["negated", "conjugated"],
)
def test_lazy_views_are_read_and_written_as_their_values(name, change, wanted):
    call = sample(name)
    for key in keys_of(call, wanted):
        actual = attempt(call, changed(call, key, change))
        if actual is None:
            assert key in written_by(call)
            assert len(written_by(call)) > 1 or isinstance(call.arguments[key], list)
        else:
            assert_same(actual, outcome(call), key)


@private_ones_too
def test_zeros_without_memory_are_zeros_or_refused(name):
    call = sample(name)
    for key in keys_of(call, is_float):
        arguments = changed(call, key, lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype))
        with contextlib.suppress(RuntimeError):
            actual = results_of(call, arguments)
            assert key not in written_by(call)
            assert_same(actual, results_of(call, changed(call, key, torch.zeros_like)), key)


@private_ones_too
@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse)")
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.to_sparse, lambda t: torch.nested.nested_tensor([t])],
    ids=["sparse", "nested"],
)
def test_other_layouts_are_refused(name, change):
    call = sample(name)
    for key in keys_of(call, torch.is_tensor):
        arguments = changed(call, key, change)
        with pytest.raises(RuntimeError):
            call.operator(**arguments)


# These arguments are FBGEMM's, and the operator has no use for them.
NEVER_READ = {
    *(
        f"permute_multi_embedding{f}.{side}_shapes"
        for f in ("", "_function")
        for side in ("in", "out")
    ),
    "reset_weight_momentum.cache_hash_size_cumsum",
    "reset_weight_momentum.lxu_cache_state",
    "permute_pooled_embs.inv_offset_dim_list",
    "permute_pooled_embs.inv_permute_list",
}


@private_ones_too
@pytest.mark.parametrize("kept", [lambda size: 0, lambda size: size - 1], ids=["freed", "short"])
def test_missing_storage_is_refused(name, kept):
    def shrunk(t):
        if t.numel():
            t.untyped_storage().resize_(kept(t.nbytes))
        return t

    call = sample(name)
    for key in keys_of(call, lambda t: True):
        if f"{name}.{key}" in NEVER_READ:
            continue
        arguments = changed(call, key, shrunk)
        # A failed assertion must not print the arguments, which would read them.
        message = "accepted"
        try:
            call.operator(**arguments)
        except RuntimeError as error:
            message = str(error)
        del arguments[key]
        assert re.match(rf"\w+: {key}\S* of shape .* bytes of storage", message)
        assert_same(tensors_in(arguments), tensors_in([call.arguments[k] for k in arguments]), key)


@each_writer
def test_a_destination_that_overlaps_itself_is_refused(name):
    call = sample(name)
    for key in set(written_by(call)) & set(keys_of(call, lambda t: t.numel() > 1)):
        arguments = changed(call, key, lambda t: t.new_zeros(()).expand(t.shape))
        with pytest.raises(RuntimeError, match=rf"{name}: {key}\S* must not overlap itself"):
            call.operator(**arguments)


def first_of(value):
    return next(t for t in tensors_in(value) if t.numel())


def in_one_buffer(call, low, high, distance):
    """The arguments, with one's first tensor starting so many bytes after another's.

    Where they overlap, both hold the bytes of `high`.
    """
    arguments = copy_of(call.arguments)
    tensors = [first_of(arguments[key]) for key in (low, high)]
    memory = torch.zeros(distance + sum(t.nbytes for t in tensors), dtype=torch.uint8)
    for t, start in zip(tensors, (0, distance), strict=True):
        values = t.clone()
        t.set_(memory.untyped_storage(), start // t.itemsize, t.shape, t.stride()).copy_(values)
    return arguments


@each_writer
def test_a_source_in_its_destination_is_read_before_it_is_written(name):
    call = sample(name)
    given = keys_of(call, torch.is_tensor)
    destinations = [key for key in given if key in written_by(call)]
    sources = [key for key in given if key not in destinations]
    for destination, source, distance in itertools.product(destinations, sources, (0, 16)):
        arguments = in_one_buffer(call, destination, source, distance)
        apart = copy_of(arguments)
        if attempt(call, copy_of(apart)) is None:
            assert attempt(call, arguments) is None
        else:
            assert_same(
                results_of(call, arguments), results_of(call, apart), f"{source} in {destination}"
            )


@each_writer
def test_destinations_may_share_a_buffer_but_no_bytes(name):
    call = sample(name)
    destinations = [key for key in keys_of(call, torch.is_tensor) if key in written_by(call)]
    for low, high in itertools.permutations(destinations, 2):
        size = first_of(call.arguments[low]).nbytes
        beside = in_one_buffer(call, low, high, -size % 8 + size)
        assert_same(effects(call.operator, beside), outcome(call))
        with pytest.raises(RuntimeError, match=f"{name}: .* must not share memory"):
            call.operator(**in_one_buffer(call, low, high, (size - 1) // 8 * 8))


def test_strided_views_are_refused_exactly_if_they_share_an_element():
    numbers, memory = torch.arange(600), torch.zeros(600)
    new, slots, outcomes = torch.ones(1, 2, 2), torch.tensor([0]), set()
    for _ in range(300):
        layouts = []
        for _ in range(2):
            gaps = torch.randint(4, (3,)).tolist()
            head = 2 + gaps[0]
            slot = 2 * head + gaps[1]
            layouts.append(
                ((2, 2, 2, 2), (2 * slot + gaps[2], slot, head, 1), int(torch.randint(30, ())))
            )
        shared = bool(torch.isin(*(numbers.as_strided(*each) for each in layouts)).any())
        outcomes.add(shared)
        with (
            pytest.raises(RuntimeError, match="share memory")
            if shared
            else contextlib.nullcontext()
        ):
            opsmith.write_kv_cache(new, new, *(memory.as_strided(*each) for each in layouts), slots)
    assert outcomes == {False, True}


def test_lists_of_strings_leak_no_memory():
    def growth():
        before = heap_bytes()
        for _ in range(20):
            torch.ops.opsmith._lend_cpu_kernels("nobody", [], ["a long enough name" * 9] * 9)
        return heap_bytes() - before

    assert any(growth() < 20 * 16 for _ in range(20))


def with_little_memory(jobs, spare=2**26):
    """What each job returns, or its error's type and text, in a process with few bytes to spare."""
    reader, writer = multiprocessing.Pipe()

    def run():
        torch.set_num_threads(1)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
        for job in jobs:
            try:
                writer.send(job())
            except Exception as error:
                writer.send(f"{type(error).__name__}: {error}")

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    writer.close()
    try:
        return [reader.recv() for _ in jobs]
    finally:
        child.kill()
        child.join()


def test_running_out_of_memory_names_the_operator_and_the_size():
    def with_a_vast_batch(name):
        """Each argument that grows with the batch repeats its first entry, in no more memory."""
        small, other = sample(name), calls_of_size(0)[name]

        def vast(t, empty):
            grows = t.dim() and t.dim() == empty.dim() and len(t) > len(empty) == 0
            return t[:1].expand(2**36, *t.shape[1:]) if grows else t

        arguments = copy_of(small.arguments)
        for key in arguments.keys() & other.arguments.keys() - set(written_by(small)):
            if all(torch.is_tensor(each[key]) for each in (arguments, other.arguments)):
                arguments[key] = vast(arguments[key], other.arguments[key])
        return lambda: small.operator(**arguments) is None

    results = dict(
        zip(PUBLIC, with_little_memory(list(map(with_a_vast_batch, PUBLIC))), strict=True)
    )
    failures = {name: text for name, text in results.items() if isinstance(text, str)}
    exhausted = {name for name, text in failures.items() if re.search("alloc|memory", text)}
    assert len(exhausted) > 40
    for name, text in failures.items():
        assert text.startswith("RuntimeError: "), text
        if name in exhausted:
            inner = name.replace("embedding_lookup", "embedding_forward")
            assert re.match(rf"RuntimeError: {inner}: out of memory: .*\d{{6}} bytes", text), text


def test_little_memory_is_enough_for_a_job_that_needs_little():
    f, rows = opsmith.functional, torch.tensor([1.0, 2, 4])
    vast, no_signals = rows.expand(2**20, 2**14, 3), torch.empty(0, 2**27 + 29)
    assert with_little_memory(
        [
            lambda: f.sum(vast).item(),
            lambda: f.mean(vast, (0, 1)).tolist(),
            lambda: f.sum(vast, (0, 2))[-2:].tolist(),
            lambda: [t.item() for t in f.aminmax(vast)],
            lambda: opsmith.fft.rfft(no_signals).shape,
        ]
    ) == [7 * 2**34, [1, 2, 4], [7 * 2**20] * 2, [1, 4], (0, 2**26 + 15)]


def test_a_standard_container_that_cannot_grow_names_the_operator():
    slots = torch.arange(2**23)
    caches = torch.zeros(2, 2**23, 1, 1, 1, dtype=torch.uint8)
    new = torch.ones(2**23, 1, 1, dtype=torch.uint8)
    (text,) = with_little_memory([lambda: opsmith.write_kv_cache(new, new, *caches, slots)])
    assert re.match(r"RuntimeError: write_kv_cache: out of memory: .* \d{8,} bytes", text)


def test_a_plan_too_large_for_the_cache_is_not_kept():
    signal = torch.ones(2**22 + 15, dtype=torch.complex128)
    before = heap_bytes()
    assert opsmith.fft.fft(signal)[0].real.item() == pytest.approx(len(signal))
    assert heap_bytes() - before < 2**27
