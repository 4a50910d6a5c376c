"""Every call is right under a graph's replay, or raises when it is captured."""

import pytest
import torch

import opsmith
from opsmith._fused import Batch
from opsmith.nn import QuantizedTableBatchedEmbedding, TableBatchedEmbedding
from opsmith.random import Generator
from support import gpu

# PyTorch keeps a graph's scratch memory for it only on a GPU. The C++ tests replay under emulation.
real = pytest.mark.skipif(not gpu.REAL, reason="needs a GPU")


def assert_replays(function, *batches):
    """Captures `function` on the first of `batches`, and replays it on each."""
    inputs = gpu.placed(batches[0])
    with gpu.capturing() as replay:
        out = function(*inputs)
    for batch in batches:
        for held, new in zip(inputs, batch, strict=True):
            held.copy_(new)
        replay()
        assert torch.equal(out.cpu(), gpu.on_gpu(function, *batch))
    opsmith.gpu.check()


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "bounds_check", ["fatal", *(pytest.param(mode, marks=real) for mode in ("warning", "ignore"))]
)
def test_lookups(quantized, bounds_check):
    module = TableBatchedEmbedding({"a": (9, 8), "b": (9, 5)}, bounds_check=bounds_check)
    module = QuantizedTableBatchedEmbedding.from_float(module) if quantized else module
    offsets = [0, 1, 3, 3, 6], [0, 0, 4, 5, 6]
    batches = [(torch.randint(9, (6,)), torch.tensor(each)) for each in offsets]
    assert_replays(gpu.placed(module).requires_grad_(False), *batches)


def test_a_replay_follows_fp8_rows_that_are_loaded_with_another_range():
    small, large = (
        QuantizedTableBatchedEmbedding.from_float(TableBatchedEmbedding({"a": rows}), "fp8")
        for rows in (torch.randn(9, 8) / 1000, torch.randn(9, 8) * 1000)
    )
    assert small.tables["a"].row_type != large.tables["a"].row_type
    batch = torch.tensor([1, 7, 8]), torch.tensor([0, 2, 3])
    # Like tables on a GPU, shared ones are loaded in place.
    module, inputs = gpu.placed(small).share_memory(), gpu.placed(batch)
    with gpu.capturing() as replay:
        out = module(*inputs)
    for source in (small, large):
        module.load_state_dict(source.state_dict())
        replay()
        assert torch.equal(out.cpu(), source(*batch))


def test_a_block_of_deferred_checks_may_lie_within_a_capture():
    module = gpu.placed(TableBatchedEmbedding({"a": (9, 8)})).requires_grad_(False)
    batch = gpu.placed([torch.tensor([9]), torch.tensor([0, 1])])
    with gpu.capturing() as replay, opsmith.gpu.deferred_checks():
        out = module(*batch)
    replay()
    with pytest.raises(RuntimeError, match="id 9"):
        opsmith.gpu.check()
    assert not out.any()


@real
def test_block_copy():
    def copy(keys, values, mapping):
        opsmith.copy_blocks([keys], [values], mapping)
        return keys

    batches = [(*torch.randn(2, 8, 16), torch.randperm(8).view(4, 2)) for _ in range(3)]
    assert_replays(copy, *batches)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=real)])
def test_products(dtype):
    assert_replays(opsmith.gemm, *(list(torch.randn(2, 67, 67).to(dtype)) for _ in range(2)))


@real
@pytest.mark.parametrize("length", [64, 1031])
def test_transforms(length):
    batches = [[torch.randn(2, length, dtype=torch.complex64)] for _ in range(2)]
    assert_replays(opsmith.fft.fft, *batches)


@real
def test_a_replay_records_its_faults_and_the_next_starts_afresh():
    keys, values, mapping = gpu.placed([torch.arange(4.0), torch.zeros(4), torch.tensor([[0, 9]])])
    with gpu.capturing() as replay:
        opsmith.copy_blocks([keys], [values], mapping)
    replay()
    mapping[0, 1] = 2
    replay()
    assert keys.tolist() == [0, 1, 0, 3]
    with pytest.raises(RuntimeError, match="the destination of copy 0 is block 9"):
        opsmith.gpu.check()


def test_random_numbers_are_refused_and_the_generator_stays_where_it_was():
    generator, out = Generator(1), gpu.placed(torch.zeros(8))
    with gpu.capturing():
        out.zero_()
        with pytest.raises(RuntimeError, match="every replay would use the same random numbers"):
            generator.uniform_(out)
    assert torch.equal(generator.uniform_(torch.empty(8)), Generator(1).uniform_(torch.empty(8)))


@pytest.mark.parametrize("deferred", [False, True])
def test_the_backward_pass_of_fused_tables_is_refused(deferred):
    optimizer = opsmith.optim.Adam()
    module = gpu.placed(TableBatchedEmbedding({"a": (9, 8)}, "sum", optimizer, deferred=deferred))
    batch = gpu.placed([torch.tensor([1]), torch.tensor([0, 1])])
    with gpu.capturing():
        loss = module(*batch).sum()
        with pytest.raises(RuntimeError, match="cannot be trained through its replays"):
            loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="would not reach the optimizer"):
            module.weights["a"].sum().backward()
    with pytest.raises(RuntimeError, match="cannot be trained through its replays"):
        loss.backward()
    module.optimizer.step()
    assert module.step == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda module, _: module.optimizer.step(), "the same step count"),
        (
            lambda module, batch: module._next_step().apply(
                [batch], [module.weights["a"][:1].detach()]
            ),
            "the same step count",
        ),
        (lambda module, _: module.reset_parameters(), "the same random numbers"),
        (lambda *_: opsmith.gpu.check(), "it waits for the GPU"),
    ],
    ids=["step", "update", "reset", "check"],
)
def test_what_a_replay_would_get_wrong_is_refused(call, reason):
    module = gpu.placed(TableBatchedEmbedding({"a": (9, 8)}, "sum", opsmith.optim.Adam()))
    batch = Batch(*gpu.placed([torch.tensor([1]), torch.tensor([0, 1])]), None, ())
    before = module.weights["a"].detach().clone()
    with gpu.capturing(), torch.no_grad():
        before.add_(0)  # PyTorch warns of an empty graph.
        with pytest.raises(RuntimeError, match=reason):
            call(module, batch)
    assert module.step == 0
    assert torch.equal(module.weights["a"], before)


@pytest.mark.parametrize(
    "name", ["draw_into", "embedding_initialize", "embedding_update", "_fused_lookup_backward"]
)
def test_the_compiler_is_told_what_not_to_capture(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.opsmith, name).default.tags


@pytest.mark.parametrize("mode", ["decoupled", "decoupled_global"])
def test_only_a_compiled_lookup_under_global_decay_is_kept_out_of_graphs(mode):
    optimizer = opsmith.optim.RowwiseAdagrad(weight_decay=0.1, weight_decay_mode=mode)
    module, tags = TableBatchedEmbedding({"a": (9, 8)}, "sum", optimizer), []

    def note_tags(graph, _):
        tags.extend(tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ()))
        return graph

    batch = torch.tensor([1]), torch.tensor([0, 1])
    with torch.no_grad():
        compiled = torch.compile(module, backend=note_tags, fullgraph=True)
        assert torch.equal(compiled(*batch), module(*batch))
    assert (torch.Tag.cudagraph_unsafe in tags) == (mode == "decoupled_global")


@real
def test_compiled_training_with_graphs_equals_eager_training():
    def train(compile_step):
        optimizer, generator = opsmith.optim.Adam(0.1), Generator(3)
        module = TableBatchedEmbedding({"a": (9, 8)}, "sum", optimizer, seed=1, device="cuda")

        @compile_step
        def loss_of(ids, offsets):
            pooled = module(ids, offsets)
            return (pooled * generator.normal_(torch.empty_like(pooled))).square().sum()

        for step in range(5):
            ids = (torch.arange(6, device="cuda") + step) % 9
            loss_of(ids, torch.tensor([0, 2, 6], device="cuda")).backward()
        return module.weights["a"], module.step

    compiled = train(torch.compile(mode="reduce-overhead"))
    torch.testing.assert_close(compiled, train(lambda function: function))
