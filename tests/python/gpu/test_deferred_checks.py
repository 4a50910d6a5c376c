import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opsmith
from opsmith import optim
from opsmith.nn import TableBatchedEmbedding
from support import gpu


def test_deferred_checks_raise_at_the_end_and_leave_the_tables_alone():
    module = gpu.placed(TableBatchedEmbedding({"a": (5, 4)}, "sum", optim.SGD(1)))
    before = module.weights["a"].clone()
    indices, offsets = gpu.placed([torch.tensor([1, 9]), torch.tensor([0, 2])])
    outputs = []

    def step():
        with gpu.running(), opsmith.gpu.deferred_checks():
            outputs.append(module(indices, offsets))
            outputs[0].sum().backward()
            outputs.append("returned")

    with pytest.raises(RuntimeError, match=r"embedding_forward: id 9 at indices\[1\].* of table 0"):
        step()
    assert outputs[1] == "returned"
    assert torch.equal(outputs[0][0], before[1])
    assert torch.equal(module.weights["a"], before)
    opsmith.gpu.check()


def step_on(module, last_id):
    device = module.weights["a"].device
    ids, offsets = (torch.tensor(each, device=device) for each in ([1, last_id], [0, 1, 2]))
    module(ids, offsets).square().sum().backward()


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


MODULES = {
    "adam": lambda: TableBatchedEmbedding({"a": (5, 4)}, "sum", optim.Adam(0.1)),
    "rounded": lambda: TableBatchedEmbedding(
        {"a": (5, 64)}, "sum", optim.SGD(2**-9), dtype=torch.bfloat16
    ),
    "decaying": lambda: TableBatchedEmbedding(
        {"a": (5, 4)},
        "sum",
        optim.RowwiseAdagrad(0.5, weight_decay=0.5, weight_decay_mode="decoupled_global"),
    ),
}


@pytest.mark.parametrize("kind", MODULES)
def test_training_goes_on_as_if_the_refused_steps_had_never_been(kind):
    expected = MODULES[kind]()
    module = gpu.placed(expected)
    for last_id in (2, 3, 2, 4):
        step_on(expected, last_id)

    def train():
        with opsmith.gpu.deferred_checks():
            for last_id in (9, 2, 9, 9, 3, 2, 9):
                step_on(module, last_id)

    with gpu.running():
        with pytest.raises(RuntimeError, match="id 9"):
            train()
        assert module.step == 3
        with opsmith.gpu.deferred_checks():
            step_on(module, 4)
    torch.testing.assert_close(
        module.cpu().state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(
    ("use", "steps"),
    [
        (lambda module: module.state_dict()["step"].clone(), 1),
        (lambda module: copy.deepcopy(module).step, 1),
        (lambda module: module.reset_parameters(), 0),
        (
            lambda module: module.load_state_dict({"step": torch.tensor(7)}, strict=False) and None,
            7,
        ),
    ],
    ids=["saved", "copied", "reset", "loaded"],
)
@pytest.mark.parametrize("on_another_thread", [False, True])
def test_the_count_is_true_when_it_is_used_within_the_block(use, steps, on_another_thread):
    module = gpu.placed(MODULES["adam"]())

    def used():
        with gpu.running():
            return use(module)

    with contextlib.suppress(RuntimeError), gpu.running(), opsmith.gpu.deferred_checks():
        step_on(module, 2)
        step_on(module, 9)
        seen = on_a_thread(used) if on_another_thread else use(module)
        step_on(module, 2)
    assert seen is None or seen == steps
    assert module.step == steps + 1


def look_up(number):
    with gpu.running():
        module = gpu.placed(TableBatchedEmbedding({"a": (5, 4)}))
        module(*gpu.placed([torch.tensor([number]), torch.tensor([0, 1])]))


def test_each_thread_has_its_own_block_and_its_own_faults():
    first_is_in, second_has_looked, first_is_out = (threading.Event() for _ in range(3))

    def first():
        try:
            with opsmith.gpu.deferred_checks():
                look_up(1)
                first_is_in.set()
                assert second_has_looked.wait(60)
        finally:
            first_is_out.set()

    def second():
        assert first_is_in.wait(60)
        with pytest.raises(RuntimeError, match="id 7"):
            look_up(7)
        with opsmith.gpu.deferred_checks():
            look_up(8)
            second_has_looked.set()
            assert first_is_out.wait(60)

    with ThreadPoolExecutor(2) as pool:
        innocent, guilty = pool.submit(first), pool.submit(second)
        innocent.result()
        with pytest.raises(RuntimeError, match="id 8"):
            guilty.result()
        for later in [look_up, lambda number: pool.submit(look_up, number).result()]:
            with pytest.raises(RuntimeError, match="id 6"):
                later(6)


def test_blocks_may_end_in_any_order():
    first, second = opsmith.gpu.deferred_checks(), opsmith.gpu.deferred_checks()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    look_up(8)
    with pytest.raises(RuntimeError, match="id 8"):
        second.__exit__(None, None, None)
    with pytest.raises(RuntimeError, match="id 7"):
        look_up(7)
    assert torch.autograd.is_multithreading_enabled()


def test_a_step_on_another_thread_has_the_true_number():
    expected = MODULES["adam"]()
    module = gpu.placed(expected)

    def step(last_id):
        with gpu.running():
            step_on(module, last_id)

    with contextlib.suppress(RuntimeError), opsmith.gpu.deferred_checks():
        step(9)
        on_a_thread(lambda: step(2))
        step(3)
    step_on(expected, 2)
    step_on(expected, 3)
    torch.testing.assert_close(module.cpu().state_dict(), expected.state_dict())


def test_a_block_that_ends_on_another_thread_raises_and_defers_no_more():
    def end_it():
        with pytest.raises(RuntimeError, match="began on another thread"):
            block.__exit__(None, None, None)

    block = opsmith.gpu.deferred_checks()
    with torch.autograd.set_multithreading_enabled(True):
        block.__enter__()
        on_a_thread(end_it)
    with pytest.raises(RuntimeError, match="id 7"):
        look_up(7)


def test_an_interrupt_is_not_replaced_by_a_fault():
    def interrupted():
        with opsmith.gpu.deferred_checks():
            look_up(7)
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="id 7"), pytest.raises(KeyboardInterrupt):
        interrupted()


def test_repairs_are_added_up_in_one_warning():
    module = gpu.placed(TableBatchedEmbedding({"a": (5, 4)}, bounds_check="warning"))
    batch = gpu.placed([torch.tensor([8, 9]), torch.tensor([0, 2])])
    warned = pytest.warns(UserWarning, match="repaired since the last check: 4")
    with warned, gpu.running(), opsmith.gpu.deferred_checks():
        module(*batch)
        module(*batch)


@pytest.mark.parametrize("own_block", [False, True])
def test_the_compiler_keeps_the_checks(own_block):
    @torch.compile(backend="aot_eager")
    def compiled(x):
        if own_block:
            with opsmith.gpu.deferred_checks():
                torch.compiler.disable(look_up)(7)
        else:
            opsmith.gpu.check()
        return x + 1

    with contextlib.nullcontext() if own_block else opsmith.gpu.deferred_checks():
        if not own_block:
            look_up(7)
        with pytest.raises(RuntimeError, match="id 7"):
            compiled(torch.ones(1))


@pytest.mark.skipif(gpu.REAL, reason="only the emulator counts waits")
def test_training_within_the_block_never_waits():
    module = MODULES["adam"]()
    with gpu.running(), opsmith.gpu.deferred_checks():
        step_on(module, 2)
        waits = gpu.emulated("waits")
        step_on(module, 3)
        assert gpu.emulated("waits") == waits
