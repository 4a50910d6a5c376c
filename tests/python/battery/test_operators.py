"""What every public operator promises, tried on each of them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from opsmith.bench.harness import threads
from support.calls import (
    LARGE,
    SMALL,
    assert_same,
    attempt,
    changed,
    each_operator,
    effects,
    guarded,
    is_float,
    keys_of,
    outcome,
    results_of,
    sample,
    tensors_in,
    variants,
)
from support.heap import heap_bytes
from support.samples import PUBLIC, calls_of_size, copy_of

INDEX = (torch.int32, torch.int64)

# State is never copied, so its layout and type are fixed. So are those of a quantizer's outputs.
FIXED = re.compile(
    r"""\w+\.(packed|lxu_cache_\w+|\w*state|uvm_cache_stats|dev_weights|D_offsets|hash_table
             |address_lookups|remappings|table_gradients|squares|step|warning|seed)
      | \w*(embedding|populate)\w*\.weights
      | (paged_attention|write_kv_cache)\.\w+_cache
      | \w+_into\.(codes|scales)
      | reset_weight_momentum\.momentum1_dev | zero_collision_hash\.metadata
      | filterbank_accumulate\.x""",
    re.VERBOSE,
)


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


# These take no batch: they make or pack weights.
WITHOUT_A_BATCH = {
    "embedding_initialize",
    "pack_weights",
    "unpack_weights_into",
    "quantize_into",
    "dequantize",
}


@pytest.mark.parametrize("name", sorted(set(PUBLIC) - WITHOUT_A_BATCH))
def test_an_empty_batch_gives_nothing_or_zeros_and_changes_nothing(name):
    call = calls_of_size(0)[name]
    assert any(t.numel() == 0 for t in tensors_in(call.arguments))
    arguments = copy_of(call.arguments, guarded)
    results = tensors_in(call.operator(**arguments))

    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        described = tensors_in(
            call.operator(**tree_map_only(torch.Tensor, mode.from_tensor, call.arguments))
        )
    for result, fake in zip(results, described, strict=True):
        # A size that depends on the data is zero, since there is none.
        shape = [size if isinstance(size, int) else 0 for size in fake.shape]
        assert_same(result, torch.zeros(shape))

    # These two count calls.
    for key in call.arguments.keys() - {"step", "uvm_cache_stats"}:
        assert_same(tensors_in(arguments[key]), tensors_in(call.arguments[key]), key)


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
    call = sample(name)
    everything = [t for t in tensors_in(call.arguments) if t.dim()]
    for key in keys_of(call, torch.Tensor.dim):
        first = next(t for t in tensors_in(call.arguments[key]) if t.dim())
        moved = changed(
            call, key, lambda t, first=first: t.to("meta") if t.shape == first.shape else t
        )
        if sum(t.is_meta for t in tensors_in(moved)) < len(everything):
            with pytest.raises(RuntimeError, match="some tensors are on the meta device"):
                call.operator(**moved)


@each_operator
def test_tensors_that_are_all_on_the_meta_device_stay_there(name):
    call = sample(name)
    arguments = tree_map_only(torch.Tensor, lambda t: t.to("meta"), call.arguments)
    try:
        results = tensors_in(call.operator(**arguments))
    except RuntimeError as error:
        results = str(error)
    if isinstance(results, str):
        assert "data-dependent" in results
        return
    expected = tensors_in(call.operator(**copy_of(call.arguments)))
    assert [(t.device.type, t.shape, t.dtype) for t in results] == [
        ("meta", t.shape, t.dtype) for t in expected
    ]


@pytest.mark.parametrize(
    "name", [n for n in torch.ops.opsmith._cpu_only_operators() if n in PUBLIC]
)
def test_one_without_a_gpu_kernel_says_so(name):
    call, on_gpu = sample(name), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with pytest.raises(NotImplementedError, match=f"{name}: this operator has no GPU kernel"):
        call.operator.redispatch(on_gpu, **copy_of(call.arguments))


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


ops = torch.ops.opsmith
# These hold floats as integers, so what shows is in the values that they stand for.
DECODERS = {
    "float_or_half_to_fused_nbit_rowwise": lambda rows: ops.fused_nbit_rowwise_to_float(rows, 4),
    "float_or_half_to_fused_8bit_rowwise": ops.fused_8bit_rowwise_to_float,
    "quantize_rows_dynamically": lambda codes, scales, zeros: (codes.T - zeros) * scales,
    "pack_weights": lambda packed: ops.linear(torch.ones(1, 72), packed, 40),
    "argmax_pool": lambda values, positions: values,
}


@each_operator
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [slice(None), slice(0, 1)], ids=["everywhere", "once"])
def test_what_is_not_finite_is_refused_or_shows_in_all_that_depends_on_it(name, value, where):
    call = sample(name)
    if name == "float_or_half_to_fused_nbit_rowwise" and where.stop and value != torch.inf:
        pytest.skip("it gives FBGEMM's bytes, whose range passes over a NaN")

    def results_with(key, number):
        def put(t):
            spots = torch.zeros(t.numel(), dtype=torch.bool)
            spots[where] = True
            return t.masked_fill_(spots.view(t.shape), number) if is_float(t) else t

        arguments = changed(call, key, put)
        if attempt(call, copy_of(arguments)) is None:
            return None
        results = results_of(call, arguments)
        return [DECODERS[name](*results)] if name in DECODERS else results

    for key in keys_of(call, is_float):
        spoiled, small, large = (results_with(key, x) for x in (value, 0.25, 2.0**14))
        if spoiled is None:
            continue
        for actual, low, high in zip(spoiled, small, large, strict=True):
            depends = low != high
            if not is_float(actual):
                # As with `Tensor.to`, a conversion to codes has no way to refuse each element.
                assert name in ("convert", "float_to_hfp8_quantized") or not depends.any(), key
            elif value == torch.inf:
                # A function with a limit, such as tanh, has all but reached it at the large number.
                at_limit = torch.isclose(actual, high, atol=1e-3)
                assert (~actual.isfinite() | at_limit)[depends].all(), key
            else:
                assert actual[depends].isnan().all(), key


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
