import copy
import warnings

import pytest
import torch

import opsmith
from opsmith import optim
from opsmith.nn import QuantizedTableBatchedEmbedding, TableBatchedEmbedding
from support import gpu, quantized
from support.bags import offsets_of, random_bags

OPTIMIZERS = {
    "dense": lambda: None,
    "sgd": lambda: optim.SGD(0.1, max_gradient=0.8),
    "adagrad": lambda: optim.Adagrad(0.1, 0.01),
    "rowwise": lambda: optim.RowwiseAdagrad(0.1, 0.01, weight_decay=0.1, max_norm=2),
    "decaying": lambda: optim.RowwiseAdagrad(
        0.1, 0.01, weight_decay=0.5, weight_decay_mode="decoupled_global"
    ),
    "adam": lambda: optim.Adam(0.1, eps=0.01, weight_decay=0.1, rowwise_bias_correction=True),
    "partial adam": lambda: optim.PartialRowwiseAdam(0.1, eps=0.01, weight_decay=0.1),
    "lamb": lambda: optim.LAMB(0.1, eps=0.01, weight_decay=0.1),
    "partial lamb": lambda: optim.PartialRowwiseLAMB(0.1, eps=0.01),
    "lars": lambda: optim.LARS(0.1, eta=0.5, weight_decay=0.1),
    "ftrl": lambda: optim.FTRL(0.1, l1=0.2, l2=0.1, beta=0.1),
    "rmsprop": lambda: optim.RMSprop(0.1, eps=0.1),
    "adadelta": lambda: optim.Adadelta(eps=0.01, weight_decay=0.1),
}


def train(module, batches):
    results = []
    for indices, offsets, weights, gradient in batches:
        results.append(module(indices, offsets, weights))
        results[-1].backward(gradient)
        results.append(None if weights is None else weights.grad)
    if module.optimizer is not None:
        module.optimizer.step()
    return results, dict(module.state_dict()), [w.grad for w in module.weights.values()]


def batches_for(module, samples, count=3, longest=4):
    batches = []
    for _ in range(count):
        batch = random_bags([len(module.weights[f]) for f in module.features], samples, longest)
        weights = None if module.pooling == "none" else torch.randn(len(batch[0])).requires_grad_()
        batches.append((*batch, weights, torch.randn_like(module(*batch))))
    return batches


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_matches_the_cpu(optimizer, pooling):
    widths = (12, 12, 12) if pooling == "none" else (16, 7, 140)
    tables = {"a": (50, widths[0]), "b": (300, widths[1]), "c": (9, widths[2])}
    module = TableBatchedEmbedding(tables, pooling, OPTIMIZERS[optimizer](), features="abcb")
    gpu.assert_as_on_cpu(train, module, batches_for(module, 9), tolerance=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise"])
def test_popular_rows_over_several_batches_repeat_bit_for_bit(optimizer):
    tables = {"few": (3, 136), "many": (70_000, 8), "one": (1, 4)}
    module = TableBatchedEmbedding(tables, "sum", OPTIMIZERS[optimizer](), deferred=True)
    batches = batches_for(module, 300, longest=6)
    gpu.assert_as_on_cpu(train, module, batches, tolerance=1e-4)
    first, second = (gpu.on_gpu(train, module, batches) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_sort_holds_over_many_tiles():
    ids = torch.randint(200, (540_000,))

    def count(table, ids):
        offsets, ones = ids.new_tensor([0, len(ids)]), table.new_ones(1, 1)
        torch.ops.opsmith.embedding_dense_gradient([table], ones, ids, offsets)
        return table.squeeze(1).long()

    assert torch.equal(gpu.on_gpu(count, torch.zeros(200, 1), ids), ids.bincount())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_initial_weights_and_stochastic_rounding_have_the_cpus_bits(dtype):
    def build_and_step(ids, gradient):
        tables = {"a": (40, 37), "b": (40, 37)}
        options = {"dtype": dtype, "seed": 5, "device": ids.device}
        module = TableBatchedEmbedding(tables, "none", optim.SGD(2**-12), **options)
        before = copy.deepcopy(module.weights)
        module(ids, ids.new_tensor([0, 40, 80])).backward(gradient)
        assert module.step.is_cpu
        return before, module.weights

    gpu.assert_as_on_cpu(build_and_step, torch.arange(80) % 40, torch.randn(80, 37))


def test_adams_bfloat16_state_is_rounded_as_on_the_cpu():
    optimizer = optim.Adam(betas=(0.5, 0.75), state_dtype=torch.bfloat16)
    module = TableBatchedEmbedding({"a": (40, 37)}, "none", optimizer)

    def step(module, ids, gradient):
        module(ids, ids.new_tensor([0, 40])).backward(gradient)
        return list(module.buffers())

    gpu.assert_as_on_cpu(step, module, torch.arange(40), torch.randn(40, 37))


def test_a_deferred_gradient_is_clipped_and_padding_is_refused():
    module = TableBatchedEmbedding({"a": (9, 5), "b": (4, 3)}, "sum", optim.SGD(1), deferred=True)

    def step(module, *batch):
        module(*batch).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        module.optimizer.step()
        return norm, module.weights

    gpu.assert_as_on_cpu(step, module, *random_bags([9, 4], 6), tolerance=1e-5)
    padded = TableBatchedEmbedding({"a": (9, 5)}, padding_idx=0)
    with pytest.raises(RuntimeError, match="'a' has a padding row, for which there is no GPU"):
        gpu.on_gpu(lambda m, *batch: m(*batch), padded, *random_bags([9], 2))


def test_strided_inputs_variable_batches_and_many_tables():
    module = TableBatchedEmbedding({str(t): (20, 1 + t % 9) for t in range(70)}, "sum", optim.SGD())
    sizes = [[f % 3, 2] for f in range(70)]
    indices, offsets = random_bags([20] * 70, [sum(s) for s in sizes])

    def step(module, indices, offsets):
        out = module(indices, offsets, batch_sizes=sizes)
        out.sum().backward()
        return out, module.weights

    strided = indices.int().repeat_interleave(2)[1::2], offsets.repeat_interleave(3)[::3]
    gpu.assert_as_on_cpu(step, module, *strided, tolerance=1e-5)


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0], [2, 3, 3], [3, 3, 3]])
def test_empty_batches_and_ids_in_no_bag(pooling, offsets):
    module = TableBatchedEmbedding({"a": (5, 4), "b": (5, 4)}, pooling, optim.Adagrad())
    batch = torch.arange(offsets[-1]), torch.tensor(offsets)
    gradient = torch.randn_like(module(*batch))
    gpu.assert_as_on_cpu(train, module, [(*batch, None, gradient)], tolerance=1e-6)


@pytest.mark.parametrize("output_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("pooling", "width"), [("sum", None), ("mean", 64), ("none", 1100)])
def test_quantized_lookups_match_the_cpu(pooling, width, output_dtype):
    module = quantized.mixed_module(pooling, width)
    module.output_dtype = output_dtype
    indices, offsets = random_bags([50] * 7, 6, longest=9)
    indices[::7] = -1
    weights = None if pooling == "none" else torch.randn(len(indices))
    tolerance = max(torch.finfo(output_dtype).eps, 1e-5)
    gpu.assert_as_on_cpu(
        lambda m, *b: m(*b), module, indices, offsets, weights, tolerance=tolerance
    )


def test_a_trained_module_is_quantized_where_it_is():
    module = TableBatchedEmbedding({"a": (30, 8)}, "sum", OPTIMIZERS["decaying"]())
    batches = batches_for(module, 3)
    train(module, batches)

    def serve(module, indices, offsets):
        served = QuantizedTableBatchedEmbedding.from_float(module, "float32", keep=0.5)
        return served(indices, offsets), served.tables["a"].dequantize()

    gpu.assert_as_on_cpu(serve, module, *batches[0][:2], tolerance=1e-5)


def error_of(run, function, *arguments):
    with pytest.raises(RuntimeError) as error:
        run(function, *arguments)
    return str(error.value)


@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize(
    ("indices", "offsets"),
    [
        ([0, 1, 7], [0, 1, 1, 2, 3]),
        ([0, -1, 2], [0, 1, 2, 2, 3]),
        ([2**62, 1, 2], [0, 1, 2, 2, 3]),
        ([0, 1, 2], [0, 2, 1, 2, 3]),
        ([0, 1, 2], [-(2**62), 1, 1, 2, 3]),
        ([0, 1, 2], [0, 1, 2**62, 3, 3]),
        ([0, 1, 2], [0, 1, 1, 2, 2]),
    ],
)
def test_bad_batches_are_refused_in_the_cpus_words(pooling, indices, offsets):
    module = TableBatchedEmbedding({"user": (5, 4), "item": (7, 4)}, pooling)
    call = (lambda m, *batch: m(*batch), module, torch.tensor(indices), torch.tensor(offsets))
    assert error_of(gpu.on_gpu, *call) == error_of(gpu.on_cpu, *call)


def test_a_bad_remapping_is_refused_in_every_mode():
    table = opsmith.nn.QuantizedTable.from_float(torch.randn(4, 8), "int8", 0.5)
    table.remapping[1] = 2
    module = QuantizedTableBatchedEmbedding({"a": table}, bounds_check="ignore")
    call = (lambda m, *batch: m(*batch), module, torch.tensor([1]), torch.tensor([0, 1]))
    assert error_of(gpu.on_gpu, *call) == error_of(gpu.on_cpu, *call)


def test_repairs_and_their_count_match_the_cpu():
    tables = {"a": (20, 8), "b": (20, 3)}
    module = TableBatchedEmbedding(tables, "mean", optim.SGD(), bounds_check="warning")
    offsets = offsets_of(torch.randint(3, (700,)))
    indices = torch.randint(-3, 23, (int(offsets[-1]) + 2,))
    offsets += torch.randint(-4, 5, offsets.shape)

    def step(module, batches):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = train(module, batches)
        return results, [int(str(w.message).split("this call: ")[1].split(".")[0]) for w in caught]

    gpu.assert_as_on_cpu(
        step, module, [(indices, offsets, None, torch.randn(350, 11))], tolerance=1e-5
    )
