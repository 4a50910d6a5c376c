"""What every public operator promises, tried on each of them."""

import ctypes
import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opsmith.bench.harness import threads
from support.heap import heap_bytes
from support.samples import PUBLIC, calls_of_size, copy_of

each_operator = pytest.mark.parametrize("name", PUBLIC)
SMALL, LARGE = 5, 3000
INDEX = (torch.int32, torch.int64)
LIBC = ctypes.CDLL(None)

# State is never copied, so its layout and type are fixed. So are those of a quantizer's outputs.
FIXED = re.compile(
    r"""\w+\.(packed|lxu_cache_\w+|\w*state|uvm_cache_stats|dev_weights|D_offsets|hash_table
             |address_lookups|remappings|table_gradients|squares|step|warning)
      | \w*(embedding|populate)\w*\.weights
      | (paged_attention|write_kv_cache)\.\w+_cache
      | \w+_into\.(codes|scales)
      | filterbank_accumulate\.x""",
    re.VERBOSE,
)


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


def check_same_or_fixed(name, change, wanted):
    call = calls_of_size(SMALL)[name]
    expected, refused = outcome(call), []
    for key, arguments in variants(call, change, wanted):
        actual = attempt(call, arguments)
        if actual is None:
            refused.append(key)
        else:
            # Another layout can take another kernel, with another order of summing.
            torch.testing.assert_close(
                actual, expected, check_dtype=False, msg=f"{key}: {{}}".format
            )
    unexpected = [key for key in refused if not FIXED.fullmatch(f"{name}.{key}")]
    assert not unexpected, f"{name} refuses {unexpected}"


@each_operator
def test_an_empty_batch(name):
    call = calls_of_size(0)[name]
    assert_same(effects(call.operator, copy_of(call.arguments, guarded)), outcome(call))


@each_operator
def test_unaligned_tensors_before_a_guard_page(name):
    call = calls_of_size(SMALL)[name]
    assert_same(effects(call.operator, copy_of(call.arguments, guarded)), outcome(call))


@each_operator
def test_strided_tensors(name):
    check_same_or_fixed(name, lambda t: torch.stack([t, t.flip(())], -1)[..., 0], torch.numel)


@each_operator
def test_mixed_index_widths(name):
    def other_width(t):
        return guarded(t.to(INDEX[t.dtype == torch.int32])) if t.dtype in INDEX else t

    if name.startswith("pruned_hashmap"):
        pytest.skip("as in FBGEMM, an id's width chooses its hash function")
    check_same_or_fixed(name, other_width, lambda t: t.dtype in INDEX and t.abs().sum() < 2**31)


@each_operator
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.to(torch.complex128),
        lambda t: t != 0,
        lambda t: t.real.to(torch.int32 if t.is_floating_point() else torch.float32),
        lambda t: torch.stack([t, t]),
        lambda t: t.new_ones(()),
        lambda t: t[:-1] if t.dim() else t[None],
        lambda t: t[..., :-1] if t.dim() else t[None][:0],
        lambda t: t[:0] if t.dim() else t[None, None],
    ],
    ids=["complex", "bool", "other kind", "higher rank", "scalar", "shorter", "narrower", "empty"],
)
def test_another_type_or_shape_is_refused_or_handled(name, change):
    call = calls_of_size(SMALL)[name]
    for key, arguments in variants(call, lambda t: guarded(change(t))):
        plain = copy_of(arguments)
        if (actual := attempt(call, arguments)) is not None:
            # Memory that is read but was never written would differ.
            assert_same(actual, effects(call.operator, plain), key)


@each_operator
def test_a_tensor_on_another_device_is_refused(name):
    call = calls_of_size(SMALL)[name]
    given = [
        key for key, value in call.arguments.items() if any(t.dim() for t in tensors_in(value))
    ]
    for _, arguments in variants(call, lambda t: t.to("meta"), lambda t: t.dim() and given[1:]):
        with pytest.raises(RuntimeError, match="some tensors are on the meta device"):
            call.operator(**arguments)


@each_operator
@pytest.mark.parametrize("value", [-2, 1000, 2**31 - 1, -(2**63), 2**63 - 1])
def test_wild_integers_stay_in_bounds(name, value):
    call = calls_of_size(SMALL)[name]
    for position in (0, 1, -1):

        def spoil(t, position=position):
            if t.dtype in INDEX and t.numel():
                limits = torch.iinfo(t.dtype)
                t.put_(
                    torch.tensor(position % t.numel()),
                    t.new_tensor(min(max(value, limits.min), limits.max)),
                )
            return t

        for key, arguments in variants(call, spoil, lambda t: t.dtype in INDEX):
            done = attempt(call, arguments) is not None
            # A negative offset, or one that is followed by a smaller, never has a meaning.
            if done and key in ("offsets", "x_offsets", "csr_seg") and (value < 0 or position == 0):
                pytest.fail(f"{key}[{position}] = {value} was accepted")


@each_operator
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_is_refused_or_shows(name, value):
    call = calls_of_size(SMALL)[name]
    clean = outcome(call)
    for key, arguments in variants(call, lambda t: t.fill_(value), torch.is_floating_point):
        actual = attempt(call, arguments)
        results = len(clean) - len(tensors_in(arguments))
        if actual is not None and results and key not in ("weights", "offsets"):
            assert not all(map(torch.equal, actual[:results], clean[:results])), key


@each_operator
def test_any_number_of_threads_gives_the_same_bits(name):
    call = calls_of_size(LARGE)[name]
    with threads(1):
        expected = outcome(call)
    for count in (2, 3, 8):
        with threads(count):
            assert_same(outcome(call), expected)


@each_operator
def test_several_python_threads_at_once(name):
    call = calls_of_size(LARGE // 10)[name]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(outcome, [call] * 8)), [outcome(call)] * 8)


@each_operator
def test_calls_leak_no_memory(name):
    call = calls_of_size(SMALL)[name]
    arguments = copy_of(call.arguments)

    def growth(calls):
        before = heap_bytes()
        for _ in range(calls):
            call.operator(**arguments)
        return heap_bytes() - before

    # A cache may fill in one round, but a leak shows in all. The smallest block is 32 bytes.
    assert any(growth(20) < 20 * 16 for _ in range(20))


def test_forked_data_loader_workers():
    calls = [calls_of_size(LARGE // 10)[name] for name in PUBLIC]
    expected = [outcome(call) for call in calls]

    def check(number):
        assert_same(outcome(calls[number]), expected[number], PUBLIC[number])
        return number

    loader = torch.utils.data.DataLoader(
        range(len(calls)),
        None,
        num_workers=2,
        collate_fn=check,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(loader) == list(range(len(calls)))


@each_operator
def test_opcheck(name):
    call = calls_of_size(SMALL)[name]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    torch.library.opcheck(call.operator, (), copy_of(call.arguments), test_utils=checks)


@each_operator
def test_it_compiles_as_one_graph(name):
    call = calls_of_size(SMALL)[name]
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(
            lambda **given: call.operator(**given), fullgraph=True, backend="aot_eager"
        )
        assert_same(effects(compiled, copy_of(call.arguments)), outcome(call))
