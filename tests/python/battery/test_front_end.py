"""The public functions and modules keep the operators' contract with PyTorch."""

import pytest
import torch
from torch import nn, tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import opsmith
from opsmith import fft, formats
from opsmith import functional as f
from support import derivatives
from support.calls import assert_same, outcome, sample, tensors_in, written_by
from support.plugin import plugged_in
from support.samples import copy_of

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

REVERSE = {"backward", "checkpoint", "grad", "double backward", "grad of grad"}
FORWARD = {"dual", "jvp", "jvp of jvp", "jvp of grad"}
BATCHED = {"vmap", "backward of vmap", "vmap of grad", "vmap of jvp"}
EVERY_TOOL = REVERSE | FORWARD | BATCHED

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    W, Z = torch.randn(8, 8), torch.randn(8, 8, dtype=torch.complex64)
    LINEAR = opsmith.nn.QuantizedLinear.from_float(nn.Linear(8, 8), "int8")
    CONV = opsmith.nn.Conv2d.from_float(nn.Conv2d(2, 3, 2), "int8")
    SPARSE = opsmith.nn.SparseConv2d.from_float(nn.Conv2d(2, 3, 1))
    CALIBRATED = opsmith.quantize_(nn.Sequential(nn.Linear(8, 8)).eval(), "int8", calibration=[W])


def image(x):
    return x.view(2, 2, 4, 4)


def through_the_cache(x):
    keys, values = torch.zeros(2, 4, 1, 8), torch.zeros(2, 4, 1, 8)
    for half in (slice(0, 4), slice(4, 8)):
        opsmith.write_kv_cache(W[half, None], x[half, None], keys, values, torch.arange(8)[half])
    return opsmith.paged_attention(W[:1, None], keys, values, tensor([[0, 1]]), tensor([8]))


def with_bias(layer, x, bias):
    return torch.func.functional_call(layer, {"bias": bias}, (x,))


# Functions of an 8 x 8 matrix, and the tools that must work on each.
FUNCTIONS = {
    "gemm of a": (lambda x: opsmith.gemm(x, W), EVERY_TOOL),
    "gemm of b": (lambda x: opsmith.gemm(W, x.T, W, alpha=2, beta=3), EVERY_TOOL),
    "gemm of c": (lambda x: opsmith.gemm(W, W.expand(2, 8, 8), x, beta=3), EVERY_TOOL),
    "gemm of conjugates": (
        lambda x: opsmith.gemm((x * Z).conj(), Z.mH, x * Z, alpha=1j, beta=2j),
        EVERY_TOOL,
    ),
    "gemm into": (lambda x: opsmith.gemm(x, W, out=torch.empty(8, 8)), set()),
    "gemm_batch": (lambda x: opsmith.gemm_batch([x, W], [W, x]), REVERSE),
    "linear": (lambda x: opsmith.linear(W, x, x[0], residual=x), REVERSE),
    "fft": (lambda x: fft.fft(x * Z, dim=0), EVERY_TOOL),
    "fft of a conjugate": (lambda x: fft.ifft2((x * Z).conj()), EVERY_TOOL),
    "fft in place": (lambda x: fft.fft(z := x * Z, out=z), set()),
    "rfft": (lambda x: fft.rfft(x, 11), EVERY_TOOL),
    "irfft": (lambda x: fft.irfft2(x * Z), EVERY_TOOL),
    "hfft": (lambda x: [fft.hfft(x * Z), fft.ihfft(x)], EVERY_TOOL),
    "maps": (lambda x: [f.relu(x), f.add(x, W), f.mul(2.0, x), f.elu(x)], {"vmap"}),
    "complex_multiply": (lambda x: f.complex_multiply(x * Z, Z), set()),
    "reductions": (lambda x: [f.sum(x, 0), f.softmax(x), *f.aminmax(x)], {"vmap"}),
    "permute": (lambda x: f.permute(x, (1, 0)), set()),
    "copy_": (lambda x: f.copy_(torch.zeros(9, 8)[1:], x), set()),
    "pool": (lambda x: f.avg_pool2d(image(x), 2), set()),
    "rounding": (lambda x: formats.quantize(x, "float32").dequantize(), set()),
    "attention": (through_the_cache, set()),
    "fill": (lambda x: opsmith.random.Generator(1).normal_(x * 1), set()),
    "QuantizedLinear": (LINEAR, EVERY_TOOL),
    "its residual": (lambda x: LINEAR(W, x), REVERSE),
    "its bias": (lambda x: with_bias(LINEAR, x, x[0]), {"backward"}),
    "Conv2d": (lambda x: CONV(image(x)), EVERY_TOOL),
    "Conv2d's bias": (lambda x: with_bias(CONV, image(x), x[0, :3]), {"backward"}),
    "calibrated": (CALIBRATED, set()),
    "SparseConv2d": (lambda x: SPARSE(image(x)), set()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_are_right_or_refused(name):
    function, required = FUNCTIONS[name]
    refused = derivatives.refusing_tools(lambda x: tensors_in(function(x)), torch.randn(8, 8))
    assert not refused & required


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_negated_view_counts_as_its_values(name):
    function, x = FUNCTIONS[name][0], torch.randn(8, 8)
    torch.testing.assert_close(function(torch.complex(x, -x).conj().imag), function(x))


@pytest.mark.parametrize("call", [
    fft.fft,
    lambda x: fft.rfft(x, 11),
    lambda x: fft.irfft(Z, 8, out=x),
    lambda x: f.silu(torch._neg_view(x)),
])  # fmt: skip
@pytest.mark.parametrize("kept", [0, 255])
def test_missing_storage_is_refused_before_pytorch_copies_it(call, kept):
    x = torch.randn(8, 8)
    x.untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match="needs 256 bytes of storage"):
        call(x)


@pytest.mark.parametrize("name", ["maps", "attention", "copy_", "rounding", "calibrated"])
@pytest.mark.parametrize("compiled", [False, True])
def test_inference_needs_no_no_grad_and_only_the_backward_pass_raises(name, compiled):
    function, x = FUNCTIONS[name][0], torch.randn(8, 8, requires_grad=True)
    torch.compiler.reset()
    results = (torch.compile(function, backend="aot_eager") if compiled else function)(x)
    assert_same(results, function(x.detach()))
    with pytest.raises(RuntimeError, match="has no gradient for"):
        sum(t.sum() for t in tensors_in(results)).backward()


@pytest.mark.parametrize("write", [
    lambda z: opsmith.gemm(Z, Z, out=z),
    lambda z: fft.fft(z, out=z),
    lambda z: fft.fft(Z, out=z),
    lambda z: f.copy_(z, Z),
    lambda z: opsmith.random.Generator(1).bits_(z),
    lambda z: opsmith.gemm(z, z.mH, z, beta=2, out=z),
    lambda z: f.copy_(z[1:], z[:-1]),
])  # fmt: skip
def test_a_write_to_a_conjugate_is_right_and_spoils_what_autograd_saved(write):
    plain = torch.randn(8, 8, dtype=torch.complex64)
    lazy = plain.conj().resolve_conj().conj()
    losses = [(torch.ones(8, requires_grad=True) * z).real.sum() for z in (plain, lazy)]
    write(plain), write(lazy)
    torch.testing.assert_close(lazy, plain, equal_nan=True)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_layers_gradient_is_that_of_the_weights_in_its_forward_pass():
    layer = opsmith.nn.QuantizedLinear.from_float(source := nn.Linear(8, 8), "float32")
    loss = layer(x := torch.randn(3, 8, requires_grad=True)).sum()
    loss.backward(retain_graph=True)
    torch.testing.assert_close(x.grad, source.weight.sum(0).expand(3, 8))
    layer.load_state_dict(type(layer).from_float(nn.Linear(8, 8), "float32").state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_draw_is_repeated_or_refused(reentrant):
    def dropout(x, generator=None):
        return x * (generator or opsmith.random.Generator(1)).bernoulli_(torch.empty(99))

    x = torch.ones(99, requires_grad=True)
    (out := checkpoint(dropout, x, use_reentrant=reentrant)).sum().backward()
    assert torch.equal(x.grad, out)
    out = checkpoint(dropout, x, opsmith.random.Generator(1), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="would draw other numbers"):
        out.sum().backward()


@pytest.mark.parametrize(
    "name",
    ["emb_inplace_update", "pruned_hashmap_insert", "lru_cache_populate_byte", "lxu_cache_lookup"],
)
def test_kernels_lent_to_fbgemm_advance_versions_and_read_negated_views(name):
    call = sample(name)

    def negated(t):
        return torch._neg_view(-t) if t.dtype.is_signed else t.clone()

    arguments = copy_of(call.arguments, negated) | {
        key: call.arguments[key].clone() for key in written_by(call)
    }
    with plugged_in():
        results = getattr(torch.ops.fbgemm, name)(*arguments.values())
    assert_same(tensors_in(results) + tensors_in(arguments), outcome(call))
    assert all(arguments[key]._version > 0 for key in written_by(call))


def test_a_compiler_is_given_no_operator_that_writes_a_complex_tensor():
    """Inductor fails on one."""

    def backend(graph, _):
        schemas = [getattr(node.target, "_schema", None) for node in graph.graph.nodes]
        assert [each.is_mutable for each in schemas if each] == [False, False]
        return graph

    z = torch.zeros_like(Z)
    torch.compile(
        lambda: fft.fft(opsmith.gemm(Z, Z, out=z), out=z), backend=backend, fullgraph=True
    )()
    torch.testing.assert_close(z, torch.fft.fft(Z @ Z), rtol=1e-4, atol=1e-4)


def test_inductor_compiles_an_operator_that_writes():
    def write(keys, key_cache, value_cache):
        torch.ops.opsmith.write_kv_cache(keys, -keys, key_cache, value_cache, torch.tensor([0, 5]))

    keys, caches = torch.randn(2, 2, 4), [torch.zeros(2, 4, 2, 4) for _ in range(2)]
    # Trying out the C++ compiler's vector extensions would take longer than the rest.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        torch.compile(write, fullgraph=True)(keys, *caches)
    assert torch.equal(caches[0].flatten(0, 1)[[0, 5]], keys)
    assert torch.equal(caches[1], -caches[0])


def test_a_compiled_dual_level_keeps_its_tangents():
    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x)
            return forward_ad.unpack_dual(opsmith.gemm(dual, W) + dual).tangent

    x = torch.randn(8, 8)
    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(x), x @ W + x)


@pytest.mark.parametrize("mode", ["warning", "ignore"])
@pytest.mark.parametrize("borrowed", [False, True])
def test_a_bounds_check_spoils_saved_ids_only_if_it_repairs_them(mode, borrowed):
    ids, offsets, table = tensor([1, 7]), tensor([0, 1, 2]), torch.ones(9, requires_grad=True)

    def check(rows):
        if not borrowed:
            return torch.ops.opsmith.bounds_check_indices(rows, ids, offsets, mode, tensor([0]))
        with plugged_in():
            code = {"warning": 1, "ignore": 2}[mode]
            return torch.ops.fbgemm.bounds_check_indices(rows, ids, offsets, code, tensor([0]))

    loss = table[ids].sum()
    check(tensor([9]))
    loss.backward(retain_graph=True)
    check(tensor([5]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
