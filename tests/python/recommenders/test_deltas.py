"""A trainer's deltas, beside a fresh export of the same model."""

import copy
import functools
import pickle
import threading
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, tensor

import opsmith
from opsmith import Publisher
from support.recommenders import (
    PLACES,
    Ranker,
    assert_agree,
    fixed_tables,
    raw_tables,
    request,
    spread,
    train,
)

raw_request = functools.partial(request, raw=True, ids_below=120)


def rows_in(path):
    """What a file holds of its tables, with a raw table's rows in the order of their ids."""
    arrays = safetensors.torch.load_file(path)
    found = {}
    for name in (name for name in arrays if name.endswith(".rows")):
        ids = arrays.get(name.replace(".rows", ".ids"))
        found[name] = arrays[name].tolist()
        if ids is not None:
            held = ids[1:, 4:].flatten() >= 0
            pairs = zip(ids[1:, :4].flatten()[held], ids[1:, 4:].flatten()[held], strict=True)
            found[name] = {int(id_): found[name][row] for id_, row in pairs}
    return found


def assert_same_bits(program, model, make_request, folder, **options):
    fresh = opsmith.compile(model, make_request(), **options)
    arguments = make_request(300, 6)
    assert torch.equal(program(*arguments), fresh(*arguments))
    program.save(folder / "served"), fresh.save(folder / "fresh")
    assert rows_in(folder / "served") == rows_in(folder / "fresh")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("raw", "options"),
    [
        (False, {"tables": "int8"}),
        (False, {"tables": {"item": "int4"}, "weights": "int8"}),
        (True, {"tables": "int8"}),
    ],
    ids=str,
)
def test_a_base_and_its_deltas_are_a_fresh_export(place, raw, options, tmp_path):
    make_request = raw_request if raw else request
    model = Ranker(raw_tables("mean", max_rows=40) if raw else fixed_tables())
    steps = functools.partial(train, model, 3, raw=raw, ids_below=120 if raw else 50)
    publisher = Publisher(steps(), make_request(), **options)
    assert publisher.save(tmp_path / "base").delta == 0
    program = opsmith.load(tmp_path / "base", tables=place, cache_bytes=512)
    evicted = 0
    for number in range(1, 6):
        program(*make_request(30))  # So that a cache on disk has old rows.
        steps()
        published = publisher.save_delta(tmp_path / "delta")
        program.apply_delta(tmp_path / "delta")
        assert published.delta == program.deltas_applied == number
        evicted += published.evicted
    assert (evicted > 0) == raw
    assert_same_bits(program, model, make_request, tmp_path, **options)


@pytest.fixture
def chain(tmp_path):
    """A model, its publisher, and the files `base`, `1` and `2`."""
    model = Ranker(fixed_tables()).eval()
    publisher = Publisher(model, request())
    publisher.save(tmp_path / "base")
    for name in "12":
        train(model)
        publisher.save_delta(tmp_path / name)
    return model, publisher


def test_a_delta_holds_only_the_rows_that_changed(chain, tmp_path):
    model, publisher = chain
    assert publisher.save_delta(tmp_path / "3") == (3, 0, 0)
    model.tables.weights["item"].data[[7, 299]] += 1
    assert publisher.save_delta(tmp_path / "4") == (4, 2, 0)
    assert (tmp_path / "4").stat().st_size - (tmp_path / "3").stat().st_size < 256


def refused_files(folder):
    other = Publisher(Ranker(fixed_tables()), request())
    other.save(folder / "other base"), other.save_delta(folder / "other")
    yield folder / "other", "another model"
    yield folder / "2", "out of order: it is delta 2, and this program needs delta 1"
    yield folder / "base", "not a delta"
    yield folder / "absent", "No such file"
    whole = (folder / "1").read_bytes()
    for size in (0, 7, 100, len(whole) // 2, len(whole) - 1):
        (folder / "cut").write_bytes(whole[:size])
        yield folder / "cut", "cut"
    header = 8 + int.from_bytes(whole[:8], "little")
    for place in range(header, len(whole), 97):
        (folder / "edited").write_bytes(
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        )
        yield folder / "edited", "edited"


@pytest.mark.parametrize("place", PLACES)
def test_a_refused_delta_changes_nothing(chain, place, tmp_path):
    program, arguments = opsmith.load(tmp_path / "base", tables=place), request(200)
    before = program(*arguments)
    for path, message in refused_files(tmp_path):
        with pytest.raises((RuntimeError, OSError), match=message):
            program.apply_delta(path)
        assert torch.equal(program(*arguments), before)
    program.apply_delta(tmp_path / "1")
    with pytest.raises(RuntimeError, match="has applied 1 already"):
        program.apply_delta(tmp_path / "1")
    program.apply_delta(tmp_path / "2")
    assert_agree(program, chain[0])


def test_a_delta_is_not_a_program(chain, tmp_path):
    with pytest.raises(RuntimeError, match="delta"):
        opsmith.load(tmp_path / "1")


def test_a_program_that_has_no_file_takes_no_delta(chain, tmp_path):
    with pytest.raises(RuntimeError, match="has not been saved or loaded"):
        opsmith.compile(chain[0], request()).apply_delta(tmp_path / "1")


@pytest.mark.parametrize("place", PLACES)
def test_a_saved_program_takes_the_later_deltas(chain, place, tmp_path):
    program = opsmith.load(tmp_path / "base", tables=place)
    program.apply_delta(tmp_path / "1")
    program.save(tmp_path / "base")
    twins = (
        opsmith.load(tmp_path / "base"),
        copy.deepcopy(program),
        pickle.loads(pickle.dumps(program)),
    )
    for each in (*twins, program):
        assert each.deltas_applied == 1
        each.apply_delta(tmp_path / "2")
        assert_agree(each, chain[0])


def test_a_failed_delta_leaves_its_changes_to_the_next(chain, tmp_path):
    model, publisher = chain
    train(model)
    with pytest.raises((RuntimeError, OSError), match="No such file"):
        publisher.save_delta(tmp_path / "no folder" / "3")
    train(model)
    assert publisher.save_delta(tmp_path / "3").delta == 3
    program = opsmith.load(tmp_path / "base")
    for name in "123":
        program.apply_delta(tmp_path / name)
    assert_same_bits(program, model, request, tmp_path)


def test_a_diverged_row_is_not_published(tmp_path):
    model = Ranker(fixed_tables())
    publisher = Publisher(model, request(), tables="int8")
    publisher.save(tmp_path / "base")
    model.tables.weights["item"].data[7, 1] = torch.inf
    with pytest.raises(ValueError, match=r"table 'item'.* id 7 "):
        publisher.save_delta(tmp_path / "delta")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.parametrize("raw", [False, True])
def test_a_restarted_trainer_goes_on_with_the_chain(raw, tmp_path):
    make_request = raw_request if raw else request
    model = Ranker(raw_tables(max_rows=40) if raw else fixed_tables())
    steps = functools.partial(train, steps=3, raw=raw, ids_below=120 if raw else 50)
    first = Publisher(steps(model), make_request(), tables="int8")
    first.save(tmp_path / "base")
    checkpoint = copy.deepcopy(model.state_dict())
    steps(model)
    first.save_delta(tmp_path / "1")
    steps(model)
    first.save_delta(tmp_path / "lost")

    model.load_state_dict(checkpoint)
    second = Publisher(steps(model), make_request(), tables="int8")
    second.resume(tmp_path / "base", [tmp_path / "1"])
    second.save_delta(tmp_path / "2")
    steps(model)
    second.save_delta(tmp_path / "3")
    program, astray = (opsmith.load(tmp_path / "base") for _ in range(2))
    for name in "123":
        program.apply_delta(tmp_path / name)
    assert_same_bits(program, model, make_request, tmp_path, tables="int8")
    astray.apply_delta(tmp_path / "1"), astray.apply_delta(tmp_path / "lost")
    with pytest.raises(RuntimeError, match="follows another delta 2"):
        astray.apply_delta(tmp_path / "3")


def test_resuming_another_models_chain_is_refused(chain, tmp_path):
    with pytest.raises(ValueError, match="but the base has"):
        Publisher(Ranker(raw_tables()), raw_request()).resume(tmp_path / "base")


def test_a_delta_that_servers_would_refuse_is_not_written(chain, tmp_path):
    model, publisher = chain
    hook = model.register_forward_hook(lambda _, __, scores: scores.repeat(1, 2))
    with pytest.raises(ValueError, match="differ from the base's"):
        publisher.save_delta(tmp_path / "3")
    hook.remove()
    with pytest.raises(ValueError, match="is the base"):
        publisher.save_delta(tmp_path / "base")
    dense, ids, offsets = request()
    with pytest.raises(ValueError, match="differ from the base's"):
        Publisher(model, (dense, ids.int(), offsets)).resume(tmp_path / "base")
    with torch.autocast("cpu"):
        publisher.save_delta(tmp_path / "3")
    program = opsmith.load(tmp_path / "base")
    for name in "123":
        program.apply_delta(tmp_path / name)
    assert_agree(program, model)


def test_an_evicted_id_reads_zeros_and_may_return(tmp_path):
    tables = opsmith.nn.DynamicEmbedding({"a": 4}, optimizer=opsmith.optim.SGD(1.0), max_rows=2)
    each = spread(tensor([1, 2, 3])), torch.arange(4)
    publisher = Publisher(tables, each)
    publisher.save(tmp_path / "base")
    program = opsmith.load(tmp_path / "base", tables="mapped")
    for id_, held in ((1, [1, 0, 0]), (2, [1, 1, 0]), (3, [0, 1, 1]), (1, [1, 0, 1])):
        tables(spread(tensor([id_])), tensor([0, 1])).sum().backward()
        publisher.save_delta(tmp_path / "delta")
        program.apply_delta(tmp_path / "delta")
        assert program(*each).any(1).tolist() == held
    assert tables.training


def test_buffers_and_plain_attributes_reach_the_server(tmp_path):
    class Scaled(Ranker):
        temperature = None

        def forward(self, *arguments):
            return super().forward(*arguments) / self.temperature

    model = Scaled(fixed_tables())
    model.head.insert(1, nn.BatchNorm1d(16))
    model.temperature = 1.0
    publisher = Publisher(model, request())
    publisher.save(tmp_path / "base")
    train(model).temperature = 3.0
    publisher.save_delta(tmp_path / "delta")
    program = opsmith.load(tmp_path / "base")
    program.apply_delta(tmp_path / "delta")
    assert_agree(program, model)


@pytest.mark.parametrize("kind", ["number", "array", "tensor", "branch"])
def test_values_from_outside_the_model_reach_the_server(kind, tmp_path):
    config = types.SimpleNamespace(
        number=1.0, array=np.ones(1, "f"), tensor=torch.ones(1), branch=0
    )

    class Configured(Ranker):
        def forward(self, *arguments):
            scores = super().forward(*arguments) / config.number + config.tensor
            return torch.from_numpy(config.array) * (scores.sin() if config.branch else scores)

    model = Configured(fixed_tables()).eval()
    publisher = Publisher(model, request())
    publisher.save(tmp_path / "base")
    vars(config)[kind] += 2
    publisher.save_delta(tmp_path / "delta")
    program = opsmith.load(tmp_path / "base")
    program.apply_delta(tmp_path / "delta")
    assert_agree(program, model)


@pytest.mark.parametrize("kind", ["own", "TorchRec"])
def test_training_alone_needs_no_new_trace(kind, tmp_path, monkeypatch):
    model, make_request = opsmith.accelerate_(Ranker(fixed_tables())), request
    if kind == "TorchRec":
        pytest.importorskip("torchrec")
        from support import torchrec_models

        model, make_request = torchrec_models.dlrm(), torchrec_models.request
    publisher = Publisher(model, make_request())
    monkeypatch.delattr(torch.export, "export")
    publisher.save(tmp_path / "base")
    model.train()(*make_request()).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert publisher.save_delta(tmp_path / "delta").rows > 0


def test_a_range_that_fp8_chose_is_kept_and_guarded(tmp_path):
    model = Ranker(fixed_tables())
    publisher = Publisher(model, request(), tables="fp8")
    publisher.save(tmp_path / "base")
    train(model, 1)
    publisher.save_delta(tmp_path / "delta")
    program = opsmith.load(tmp_path / "base")
    program.apply_delta(tmp_path / "delta")
    arguments = request(100)
    assert torch.equal(
        program(*arguments), opsmith.compile(model, request(), tables=program.tables)(*arguments)
    )
    model.tables.weights["user"].data[0] = 1e4
    with pytest.raises((RuntimeError, ValueError), match="range"):
        publisher.save_delta(tmp_path / "delta")


@pytest.mark.parametrize("place", PLACES)
def test_requests_see_whole_rows_and_one_set_of_dense_weights(place, tmp_path):
    class Stamped(nn.Module):
        """Every weight is the number of the last delta."""

        def __init__(self):
            super().__init__()
            self.tables = opsmith.nn.TableBatchedEmbedding({"a": torch.zeros(64, 96)})
            self.first, self.second = nn.Linear(1, 40), nn.Linear(1, 40)

        def forward(self, x, ids, offsets):
            return self.tables(ids, offsets), self.first(x), self.second(x.sin())

    model, arguments = Stamped(), (torch.zeros(64, 1), torch.arange(64), torch.arange(65))
    publisher = Publisher(model, arguments)
    for number in range(30):
        for weight in model.parameters():
            weight.data.fill_(number)
        (publisher.save_delta if number else publisher.save)(tmp_path / str(number))
    program = opsmith.load(tmp_path / "0", tables=place)
    deltas = threading.Thread(
        target=lambda: [program.apply_delta(tmp_path / str(n)) for n in range(1, 30)]
    )
    deltas.start()
    while deltas.is_alive():
        applied = program.deltas_applied
        rows, first, second = program(*arguments)
        assert (rows == rows[:, :1]).all()
        assert torch.cat([first, second]).unique().numel() == 1
        assert rows.min() >= first[0, 0] >= applied
    assert all((each == 29).all() for each in program(*arguments))


@pytest.mark.parametrize("trainer", ["plain", "plug-in", "fuse"])
def test_a_torchrec_trainer(trainer, tmp_path):
    pytest.importorskip("torchrec")
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    from support import torchrec_models as models
    from support.plugin import plugged_in

    model = models.dlrm()
    if trainer == "fuse":
        opsmith.torchrec.fuse(model, opsmith.optim.Adagrad(0.1))
    elif trainer == "plug-in":
        model = fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with plugged_in():
        publisher = Publisher(model, models.request(), tables="int8")
        publisher.save(tmp_path / "base")
        model(*models.request(3, 2)).sum().backward()
        optimizer.step()
        assert 0 < publisher.save_delta(tmp_path / "delta").rows <= 24
        program = opsmith.load(tmp_path / "base")
        program.apply_delta(tmp_path / "delta")
        assert_same_bits(program, model, models.request, tmp_path, tables="int8")
