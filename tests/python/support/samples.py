"""A valid call of every public operator and some private ones.

Calls are recorded from the front end where there is one. Each scenario takes the size of its batch.
"""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn, tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import opsmith
from opsmith import audio, formats
from opsmith import functional as f
from support.bags import offsets_of, random_bags
from support.quantized import Packed, mixed_module
from support.row_cache import Cache
from support.sparse_cases import CASES, arguments_for

ops = torch.ops.opsmith
PUBLIC = sorted(
    name
    for schema in torch._C._jit_get_all_schemas()
    if (name := schema.name.removeprefix("opsmith::")) != schema.name and name[0] != "_"
)
# Those that are not public, but write to a caller's tensor or take floats.
PRIVATE = [
    "_all_gather",
    "_all_reduce",
    "_layer_all_reduce",
    "_quantized_embedding_update",
    "_reduce_scatter",
]
_kept_open = []


def embedding(n):
    batch = random_bags([60, 50], n)
    scales = torch.rand(len(batch[0]), requires_grad=True)
    tables = {"a": (60, 20), "b": (50, 7)}
    module = opsmith.nn.TableBatchedEmbedding(tables, optimizer=opsmith.optim.Adagrad(lr=0.1))
    module(*batch, scales).square().sum().backward()
    weights = [torch.randn(shape, requires_grad=True) for shape in tables.values()]
    ops.embedding_lookup(weights, *batch).square().sum().backward()
    ops.bounds_check_indices(tensor([60, 50]), *batch, "fatal", tensor([0]))


def serving(n):
    values = torch.randn(n, 40)
    ops.dequantize_rows(ops.quantize_rows(values, "int4"), "int4", 40)
    module = mixed_module()
    batch = random_bags([50] * 7, n)
    module(*batch, torch.rand(len(batch[0])))
    name, table = next(iter(module.tables.items()))
    module.update(name, torch.arange(min(n, 50)), torch.randn(min(n, 50), table.width))
    with tempfile.TemporaryDirectory() as folder:
        module.save(path := Path(folder, "tables"))
        _kept_open.append(opsmith.nn.DiskEmbedding(path, 1 << 20))
    _kept_open[-1](*batch, torch.rand(len(batch[0])))
    fused = ops.float_or_half_to_fused_nbit_rowwise(values, 4)
    ops.fused_nbit_rowwise_to_float(fused, 4)
    ops.fused_nbit_rowwise_to_half(fused, 4)
    ops.fused_nbit_rowwise_to_float_or_half(fused, 4, 5)
    fused = ops.float_or_half_to_fused_8bit_rowwise(values)
    for result in ("float", "half", "bfloat16", "float_or_half"):
        getattr(ops, f"fused_8bit_rowwise_to_{result}")(fused)
    ops.bfloat16_quantized_to_float(ops.float_to_bfloat16_quantized(values))
    ops.hfp8_quantized_to_float(ops.float_to_hfp8_quantized(values, 4, 7, 200.0), 4, 7)


def packed_tables(n):
    packed, (ids, offsets) = Packed(["int8", "int8"], [8, 8], 5), random_bags([5, 5], n)
    ops.int_nbit_split_embedding_codegen_lookup_function(*packed.lookup_arguments(ids, offsets))
    starts, tables = tensor([0, 5, 10]), torch.randint(2, ids.shape).int()
    ops.pruned_array_lookup(ids, offsets, torch.arange(10), starts)
    ops.pruned_array_lookup_from_row_idx(ids, tables, torch.arange(10), starts)
    slots = torch.full((10, 2), -1)
    ops.pruned_hashmap_insert(ids, ids + 1, offsets, slots, starts)
    ops.pruned_hashmap_lookup(ids, offsets, slots, starts)
    ops.init_address_lookup(torch.zeros(2 * n).long(), tensor([0, n, 2 * n]), tensor([n, n // 2]))
    new = packed.buffer.flip(0)
    ops.emb_inplace_update(*packed.layout(), new, tables, ids, ids * 12)
    ops.linearize_cache_indices(starts, ids, offsets)
    ops.linearize_cache_indices_from_row_idx(starts, tables, ids)
    for cache in (Cache("lru", 2, 4), Cache("lfu", 2, 4), Cache("direct", 4, 1)):
        cache.populate(ids, 1)
        cache.lookup(ids)


def _float32_count(arguments):
    tensors = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.numel()]
    return sum(
        {torch.float32: 1, torch.half: -9, torch.bfloat16: -9}.get(t.dtype, 0) for t in tensors
    )


@functools.cache
def _seed_for(name):
    """One that gives float32 wherever floats may go, so that derivatives can be measured."""
    return max(range(5, 45), key=lambda seed: _float32_count(arguments_for(name, seed, 5)))


def _sparse_without_samples():
    none, floats, zero, two = tensor([]).long(), tensor([]), tensor([0]), tensor([1, 0])
    for scan in ("complete", "inclusive", "exclusive"):
        getattr(ops, f"asynchronous_{scan}_cumsum")(none)
    ops.offsets_range(none, 0), ops.invert_permute(none), ops.segment_sum_csr(0, zero, floats)
    ops.expand_into_jagged_permute(none, zero, zero, 0)
    ops.permute_1D_sparse_data(none, none, none, floats)
    ops.permute_2D_sparse_data(two, none.view(2, 0), none, floats)
    ops.permute_2D_sparse_data_input1D(two, none, none, 0, floats)
    ops.permute_pooled_embs(floats.view(0, 3), tensor([0, 1, 3]), two, tensor([0, 2, 3]), two)
    ops.block_bucketize_sparse_features(none, none, True, True, two + 1, 2, floats)
    ops.block_bucketize_sparse_features_inference(none, none, True, True, two + 1, 2, floats)
    ops.jagged_to_padded_dense(floats, [zero], [3]), ops.dense_to_jagged(floats.view(0, 3), [zero])
    ops.group_index_select_dim0([torch.ones(3, 2)], [none])
    ops.get_unique_indices(none, 9, True), ops.get_unique_indices_with_inverse(none, 9, True, True)
    ops.keyed_jagged_index_select_dim1(floats, none, zero, none, 0, floats)
    rows, dense = floats.view(0, 2), floats.view(0, 2, 2)
    ops.jagged_dense_elementwise_add_jagged_output(rows, [zero], dense)
    ops.jagged_dense_dense_elementwise_add_jagged_output(rows, [zero], dense, dense)
    ops.jagged_dense_elementwise_mul(rows, [zero], dense), ops.jagged_softmax(rows, zero, 2)
    ops.batched_dense_vec_jagged_2d_mul(rows, rows, zero)
    ops.jagged_dense_bmm(rows, zero, dense, 2), ops.jagged_jagged_bmm(rows, rows, zero, 2)
    moves = [rows], tensor([[0, 0, 1, 0, 1, 0]]), none, none, [1]
    ops.permute_multi_embedding(*moves), ops.permute_multi_embedding_function(*moves)
    ops.batch_index_select_dim0(torch.ones(6), none, [0], [3], [2])
    ops.jagged_index_select(rows, none, none), ops.reorder_batched_ad_lengths(none, zero, 0)
    ops.reorder_batched_ad_indices(zero, none, zero, zero, 0)


def sparse(n):
    if n == 0:
        _sparse_without_samples()
    for name in CASES if n else ():
        if hasattr(ops, name):
            getattr(ops, name)(*arguments_for(name, _seed_for(name), n))
    lengths = torch.randint(1, 4, (n,))
    offsets, order, count = offsets_of(lengths), torch.randperm(n), int(lengths.sum())
    ops.permute_sparse_data_backward(torch.randn(count), order, lengths, count)
    ops.jagged_to_padded_dense_backward(torch.randn(n, 3, 5), [offsets], count)
    ops.group_index_select_dim0_backward([torch.randn(n, 9)], [order // 2], [n])
    ops.select_dim1_to_permute(lengths, offsets, order, n)
    x, y = torch.randn(2, count, 4)
    ops.jagged_dense_elementwise_mul_backward(x, [offsets], torch.randn(n, 2, 4), y)
    ops.batched_dense_vec_jagged_2d_mul_backward(torch.randn(n, 4), torch.randn(n, 2), x, offsets)
    ops.jagged_softmax_backward(x, y, offsets, 3)
    ops.batch_index_select_dim0_backward(torch.randn(4 * n), order // 2, [n], [n], [4])


def raw_ids(n):
    (ids, offsets), two = random_bags([50, 50], n), tensor([0, 1, 2])
    ops.jagged_unique_indices(50 * two, two, offsets, ids)
    slots, scores = torch.full((40, 1), -1), torch.zeros(40, 1).int()
    settings = {"input_metadata": ids.int() + 1, "eviction_threshold": 30}
    ops.zero_collision_hash(ids, slots, 3, True, metadata=scores, **settings)
    first, no_floats = tensor([0]), torch.empty(0)
    weights = torch.randn(50 * 3), no_floats, no_floats, first, first
    sums = torch.rand(50), no_floats, first, first
    rows = ids, tensor([0, len(ids)]), first, first
    ops.reset_weight_momentum(*weights, *sums, tensor([0, 3]), *rows, first, first, 0)


def gemm(n):
    x, weight = torch.randn(n, 72), torch.randn(40, 72)
    opsmith.gemm(x, weight.T, torch.randn(n, 40), beta=2)
    opsmith.gemm(x, weight.T)
    opsmith.gemm(x, weight.T, out=torch.zeros(n, 40))
    opsmith.gemm_batch([x, x], [weight.T, weight.T])
    opsmith.linear(x, weight, torch.randn(40))
    layer = opsmith.nn.QuantizedLinear.from_float(nn.Linear(72, 40), "int8")
    codes = formats.quantize(x, "int8")
    layer(x, torch.randn(n, 40)), layer(codes), layer.weight.scaled_matrix().dequantize()
    ops.gather_weights(layer.weight.packed, torch.arange(n) % 40, 72, torch.float32)
    ops.linear_sliced(x, layer.weight.packed, 12, torch.randn(12), False, 3, tensor([n // 2, n]))
    layer.forward_static(codes.codes, 0.02, 0, 0.05, 3)
    formats.quantize_rows_dynamically(x)
    formats.convert_qs16_to_qs8((99 * x).short(), 1.0, 2.0)


def attention(n):
    keys, values = torch.randn(2, 2 * n + 1, 4, 2, 8).unbind()
    new, blocks = torch.randn(n, 2, 8), torch.arange(n)
    opsmith.block_copy(keys, values, blocks, blocks + n, blocks + 1)
    opsmith.copy_blocks([keys], [values], torch.stack([blocks, blocks + n], 1))
    opsmith.write_kv_cache(new, -new, keys, values, 3 * blocks)
    opsmith.paged_attention(new, keys, values, torch.arange(2 * n).view(n, 2), blocks % 8 + 1)
    x = torch.randn(n, 2, 5, 8)
    f.scaled_dot_product_attention(x, x.flip(2), -x, torch.randn(n, 1, 5, 5), is_causal=True)
    f.rotary_embedding(x, torch.randn(5, 4), torch.randn(5, 4))
    offsets = 3 * torch.arange(n + 1)
    q, k, v = (torch.randn(3 * n, 2, 8, requires_grad=True) for _ in range(3))
    opsmith.jagged_attention(q, k, v, offsets, scale=0.1, dropout_p=0.2).square().sum().backward()
    out = opsmith.hstu_attention(q, k, v, offsets, max_seq_len=3, alpha=0.1, num_targets=blocks % 2)
    out.square().sum().backward()


def dense(n):
    def leaf(*shape, scale=0.1):
        return (scale * torch.randn(shape)).requires_grad_()

    x = 0.2 * opsmith.dot_interaction(leaf(n, 9, scale=2), leaf(n, 3, 9, scale=2), order=[2, 0, 1])
    x = ops.dense_layer(ops.dropout(x, tensor(5), 0.3), leaf(12, 15), leaf(12))
    ops.cross_layer(x, -x, leaf(4, 12), leaf(12, 4), leaf(12))[0].square().sum().backward()


def conv(n):
    x = torch.randn(n, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    layer = opsmith.nn.Conv2d.from_float(nn.Conv2d(8, 12, 3, padding=1), "int8")
    codes = f.quantize(x, 0.03, 1)
    layer(x), layer.forward_static(codes, (0.05, 0))
    opsmith.nn.SparseConv2d.from_float(nn.Conv2d(8, 4, 1))(x)
    f.max_unpool2d(*f.max_pool2d_with_indices(x, 2), (5, 6))
    f.max_pool2d(x, 2), f.avg_pool2d(x, 2), f.resize_bilinear(x, (7, 4))
    f.tanh(x), f.elu(x, 2.0), f.add(x, -x / 3), f.mul(x, x[:, :1], clamp=(0, 1)), f.sub(x, 2.0)
    f.multiply_add(x, torch.randn(8, 1, 1), torch.randn(8, 1, 1))
    f.complex_multiply(x.to(torch.complex64), x.to(torch.complex64))
    f.sum(x, (0, 2)), f.aminmax(x, 1), f.softmax(x, 1), f.pad(x, (1, 2)), f.permute(x, (0, 3, 1, 2))
    f.pixel_shuffle(x, 2), f.gather(x, 2, torch.arange(6).view(1, 1, 1, 6) % 5)
    f.group_norm(x, 2, torch.randn(8), torch.randn(8), residual=-x / 2)
    f.look_up(codes.codes.view(torch.uint8), torch.randperm(256).byte())


def signal(n):
    x = torch.randn(n, 60, dtype=torch.complex64)
    opsmith.fft.fft(x)
    ops.fft_in_place(x, [1], False, "ortho")
    sound = torch.randint(-9000, 9000, (n, 512), dtype=torch.int16)
    audio.rfft(sound), audio.mel_filterbank(sound)
    audio.fftr(audio.bfly4(sound.view(n, 256, 2), audio.twiddles(256), 1))
    ops.filterbank_accumulate(sound[:, :4].int(), tensor([1, 2, 1]).byte(), sound.new_ones(4, 2))
    opsmith.random.Generator(1).normal_(torch.zeros(n, 99))
    opsmith.random.Sobol.from_engine(torch.quasirandom.SobolEngine(9)).draw(n)


def collective(n):
    _kept_open.append(group := opsmith.Communicator())
    x = torch.randn(n, 8)
    group.all_reduce(x), group.all_gather(x), group.reduce_scatter(x)
    opsmith.nn.RowParallelLinear.from_float(nn.Linear(8, 4), group)(x)


@dataclass
class Call:
    operator: torch._ops.OpOverload
    arguments: dict


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator.namespace == "opsmith":
            names = [argument.name for argument in operator._schema.arguments]
            given = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
            given.pop("plans", None)
            self.calls.setdefault(operator._opname, Call(operator, copy_of(given)))
        return operator(*args, **(kwargs or {}))


def copy_of(arguments, copy=lambda t: t.detach().clone()):
    """A handle is an open file, which a copy would not be."""
    return {
        name: value if name == "handle" else tree_map_only(torch.Tensor, copy, value)
        for name, value in arguments.items()
    }


@functools.cache
def calls_of_size(n):
    with torch.random.fork_rng([]), Recorder() as recorder:
        torch.manual_seed(n)
        for scenario in (
            embedding,
            serving,
            packed_tables,
            sparse,
            raw_ids,
            gemm,
            attention,
            dense,
            conv,
            signal,
            collective,
        ):
            scenario(n)
    # These are made of other operators, which are all that the recorder sees.
    names = {"keys": [["a", "b"]], "lengths": [[3, 9]], "groups": [["b", "a"], ["b"]]}
    pooled = torch.randn(n, 12, generator=torch.Generator().manual_seed(n))
    regrouping = Call(ops.regroup_keyed_tensor.default, {"pooled_embs": [pooled], **names})
    given = recorder.calls["embedding_forward"].arguments
    batch = {name: given[name] for name in ("weights", "indices", "offsets")}
    lookup = Call(ops.embedding_lookup.default, batch)
    return {**recorder.calls, "embedding_lookup": lookup, "regroup_keyed_tensor": regrouping}
