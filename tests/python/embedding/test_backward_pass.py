"""One update for each backward pass, however the pass reaches the tables."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support.twins import EPS, RATE, Model, assert_trains_alike, batch

each_kind = pytest.mark.parametrize("kind", ["fused", "deferred"])


def scales_for(*batches):
    return [torch.linspace(-1, 2, len(ids), requires_grad=True) for ids, _ in batches]


def twice(model, batches, scales):
    return sum(model(*b, s).sum() for b, s in zip(batches, scales, strict=True))


def twice_the_same(model, batches, scales):
    return (model.tables(*batches[0]) + model.tables(*batches[0])).sum() + twice(
        model, batches, scales
    )


def checkpointed(reentrant, depth=1):
    def loss(model, batches, scales):
        def run(bags, scale, depth):
            if depth == 0:
                return model(*bags, scale * model(*bags, scale).mean())
            return checkpoint(lambda s: run(bags, s, depth - 1), scale, use_reentrant=reentrant)

        return sum(run(b, s, depth).sum() for b, s in zip(batches, scales, strict=True))

    return loss


def tied_output(model, batches, scales):
    films = model.tables.weights["film"]
    early = (scales[1][:3] @ films.T).tanh().sum()  # Its gradient reads the rows last of all.
    logits = model(*batches[0], scales[0]) @ films.T
    return early + nn.functional.cross_entropy(logits, torch.arange(5))


def tied_lookup(model, batches, scales):
    users = nn.functional.embedding(
        torch.tensor([2, 2, 8]), model.tables.weights["user"], sparse=True
    )
    return users.square().sum() + twice(model, batches, scales)


def tied_alone(model, batches, scales):
    return model.tables.weights["user"].square().sum() * scales[0].sum() * scales[1].sum()


LOSSES = {
    "twice": twice,
    "twice the same": twice_the_same,
    "checkpointed": checkpointed(False),
    "reentrant": checkpointed(True),
    "reentrant twice over": checkpointed(True, 2),
    "tied output": tied_output,
    "tied lookup": tied_lookup,
    "tied alone": tied_alone,
}


def loop_of(loss, wrap=lambda function: function):
    def loop(model):
        found, run = [], loss if model.kind == "plain" else wrap(loss)
        for step in range(3):
            scales = scales_for(*(batches := [batch(step), batch(step + 10)]))
            run(model, batches, scales).backward()
            model.step()
            found += [scale.grad for scale in scales]
        assert model.kind == "plain" or model.tables.step == 3
        assert all(weight.grad is None for weight in model.tables.weights.values())
        return found

    return loop


@each_kind
@pytest.mark.parametrize("name", LOSSES)
def test_a_pass_takes_one_step(kind, name):
    assert_trains_alike(kind, loop_of(LOSSES[name]))


@pytest.mark.parametrize(
    ("kind", "name", "backend"),
    [
        ("fused", "twice the same", "inductor"),
        ("deferred", "twice the same", "aot_eager"),
        ("fused", "tied output", "aot_eager"),
        ("fused", "checkpointed", "aot_eager"),
    ],
)
def test_a_compiled_pass_takes_one_step(kind, name, backend):
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": backend, "dynamic": kind == "deferred"}
    assert_trains_alike(kind, loop_of(LOSSES[name], lambda f: torch.compile(f, **options)))


@each_kind
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_whole_step_can_be_compiled(kind, compiled_autograd):
    def loop(model):
        def step(bags):
            model.zero_grad()
            model(*bags).sum().backward()
            if kind == "deferred":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            model.optimizer.step()

        with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
            run = step if model.kind == "plain" else torch.compile(step, backend="aot_eager")
            for _ in range(2):
                run(batch(0))

    torch.compiler.reset()
    assert_trains_alike(kind, loop)


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: m.half().float()])
@pytest.mark.parametrize("given", [False, True])
def test_an_output_layer_may_hold_the_table(given, duplicate):
    start = torch.randn(6, 4).half().float()
    head, plain = nn.Linear(4, 6, bias=False), nn.Parameter(start.clone())
    head.weight.data.copy_(start)
    tables = TableBatchedEmbedding(
        {"t": head.weight if given else start}, "none", optim.Adagrad(RATE, EPS)
    )
    head.weight = tables.weights["t"]
    tables, head = model = duplicate(nn.ModuleList([tables, head]))
    dense = torch.optim.SGD(model.parameters(), 100)  # It must find no gradient to apply again.
    optimizer, ids = torch.optim.Adagrad([plain], RATE, eps=EPS), torch.tensor([1, 5, 1])
    for _ in range(2):
        head(tables(ids, torch.tensor([0, 3]))).tanh().sum().backward()
        (plain[ids] @ plain.T).tanh().sum().backward()
        dense.step(), optimizer.step(), optimizer.zero_grad()
    assert_close(head.weight.detach(), plain.detach())


@each_kind
def test_reading_gradients_trains_nothing(kind):
    def loop(model):
        (scales,) = scales_for(bags := batch(0))
        loss = model(*bags, scales).sum()
        found = torch.autograd.grad(loss, [scales, model.head.bias], retain_graph=True)
        loss.backward(inputs=[model.head.weight], retain_graph=True)
        model.step()
        assert_close(model.rows(), Model("plain").rows(), rtol=0, atol=0)
        loss.backward(inputs=[p for p in model.parameters() if p.requires_grad])
        model.step()
        return found

    assert_trains_alike(kind, loop)


@each_kind
@pytest.mark.parametrize("named", [["user"], ["film"], ["user", "film"], []], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("with_the_rest", [False, True])
def test_backward_trains_the_tables_among_its_inputs(kind, compiled, named, with_the_rest):
    def loop(model):
        tables = model.tables.weights
        others = [p for p in model.parameters() if all(p is not w for w in tables.values())]
        chosen = [model.head.weight, *(tables[name] for name in named)]
        run = model
        if compiled and model.kind != "plain":
            run = torch.compile(model, backend="aot_eager", fullgraph=True)
        loss = (run(*batch(0)) @ tables["film"].T).tanh().sum()
        loss.backward(inputs=chosen + [p for p in others if with_the_rest and p.requires_grad])
        model.step()
        after_the_first = model.rows()
        run(*batch(1)).sum().backward()
        model.step()
        return after_the_first

    torch.compiler.reset()
    assert_trains_alike(kind, loop)


@each_kind
def test_backward_takes_all_of_a_models_parameters_as_inputs(kind):
    def loop(model):
        for step in range(4):
            model(*batch(step)).sum().backward(inputs=list(model.parameters()))
            if kind == "fused" or step % 2:
                model.step()

    assert_trains_alike(kind, loop)


def test_a_gradient_that_cannot_be_returned_is_refused():
    model = Model("fused")
    films = model.tables.weights["film"]
    for inputs in ([films], list(model.parameters())):
        loss = (model(*batch(0)) @ films.T).sum()
        with pytest.raises(RuntimeError, match="cannot return the gradient of fused tables"):
            torch.autograd.grad(loss, inputs, allow_unused=True)
    for only_looked_up in (films, torch.autograd.graph.get_gradient_edge(films)):
        with pytest.raises(RuntimeError, match="cannot return the gradient of fused tables"):
            torch.autograd.grad(model(*batch(0)).sum(), [only_looked_up], allow_unused=True)
    swapped = {"user.weight": torch.zeros(9, 4, requires_grad=True)}
    with pytest.raises(RuntimeError, match="table 'user' has been swapped"):
        torch.func.functional_call(model.tables, swapped, batch(0))
    assert_close(model.rows(), Model("plain").rows(), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [None, optim.SGD()])
def test_second_derivatives_are_refused(optimizer):
    tables = TableBatchedEmbedding({"user": (9, 4), "film": (7, 3)}, optimizer=optimizer)
    (scales,) = scales_for(bags := batch(0))
    (found,) = torch.autograd.grad(tables(*bags, scales).sum(), scales, create_graph=True)
    with pytest.raises(NotImplementedError, match="differentiated again"):
        (found.square().sum() + scales.sum()).backward()


@each_kind
def test_a_pass_that_fails_leaves_nothing_behind(kind):
    def loop(model):
        (scales,) = scales_for(bags := batch(0))
        scales.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(*bags, scales).sum().backward()
        if model.kind == "plain":
            model.optimizer.zero_grad()
        model(*batch(1)).sum().backward()
        model.step()

    assert_trains_alike(kind, loop)


def test_rows_that_changed_since_forward_are_noticed():
    model = Model("fused")
    first, second = (model(*batch(0), *scales_for(batch(0))).sum() for _ in "ab")
    first.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_two_modules_cannot_train_one_table():
    weight = torch.ones(2, 2)
    modules = [TableBatchedEmbedding({"t": weight}, optimizer=optim.Adam()) for _ in "ab"]
    with pytest.raises(RuntimeError, match="two modules train the same table"):
        sum(m(torch.tensor([0]), torch.tensor([0, 1])).sum() for m in modules).backward()
    assert weight.eq(1).all()


@each_kind
@pytest.mark.parametrize("from_all_frozen", [False, True])
def test_one_table_can_be_frozen(kind, from_all_frozen):
    def loop(model):
        model.tables.requires_grad_(not from_all_frozen)
        model.tables.weights["film"].requires_grad = True
        for step in range(2):
            model.tables.weights["user"].requires_grad = False
            loss = model(*batch(step)).sum()
            model.tables.weights["user"].requires_grad = True  # Too late for this pass.
            loss.backward()
            model.step()

    assert_trains_alike(kind, loop)


def test_freezing_after_forward_stops_the_update():
    model = Model("fused")
    loss = model(*batch(0)).sum()
    model.tables.requires_grad_(False)
    loss.backward()
    assert_close(model.rows(), Model("plain").rows(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "replace",
    [
        lambda module, new: setattr(module.t.weight, "data", new),
        lambda module, new: module.t.weight.set_(new),
        lambda module, new: setattr(module.t, "weight", nn.Parameter(new)),
        lambda module, new: module.weights.update(t=nn.Parameter(new)),
        lambda module, new: module.t.load_state_dict({"weight": new}, assign=True),
    ],
)
def test_a_step_follows_new_memory_and_new_settings(replace):
    module = TableBatchedEmbedding({"t": torch.zeros(1, 2)}, optimizer=optim.SGD(1))
    bags = torch.tensor([0]), torch.tensor([0, 1])
    module(*bags).sum().backward()
    replace(module, torch.full((1, 2), 10.0))
    module(*bags).sum().backward()
    module.optimizer.param_groups[0]["lr"] = 3
    module(*bags).sum().backward()
    assert module.weights["t"].tolist() == [[6, 6]]


def test_an_exported_program_has_ordinary_tables():
    model, plain = Model("fused"), Model("plain")
    torch.export.save(torch.export.export(model, batch(0)), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    for each in (program, plain):
        each(*batch(0)).sum().backward()
    assert_close(program.tables.user.weight.grad, plain.tables.user.weight.grad)


def test_a_table_is_read_and_written_without_no_grad():
    weight = Model("fused").tables.weights["user"]
    weight.copy_(torch.ones(9, 4))
    weight[0] = 3
    assert weight.numpy().sum() == 44


@each_kind
def test_tables_are_freed_with_their_module(kind):
    model = Model(kind)
    model(*batch(0)).sum().backward()
    model.step()
    weight = weakref.ref(model.tables.weights["user"])
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
