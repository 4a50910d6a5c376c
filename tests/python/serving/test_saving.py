"""A save changes a file's tables, and nothing else about it."""

import contextlib
import copy
import os
import pickle
import resource
import shutil
import signal
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from opsmith.nn import DiskEmbedding
from opsmith.nn import QuantizedTableBatchedEmbedding as Served
from support.quantized import column_of, mixed_module, one_column

FROM_A_FILE = {"mapped": Served.open, "disk": lambda path: DiskEmbedding(path, 999)}
OPENERS = {**FROM_A_FILE, "memory": lambda path: copy.deepcopy(Served.open(path))}
each_opener = pytest.mark.parametrize("opener", OPENERS.values(), ids=list(OPENERS))
each_file_opener = pytest.mark.parametrize("opener", FROM_A_FILE.values(), ids=list(FROM_A_FILE))
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make other users' files")


@pytest.fixture
def path(tmp_path):
    one_column([0] * 4).save(path := tmp_path / "tables")
    return path


def put(module, row, value):
    module.update("t", torch.tensor([row]), torch.tensor([[float(value)]]))


def fork(function):
    if (child := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def add_to_file(path, tensors, metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = {**file.metadata(), **metadata}
    tensors = {**safetensors.torch.load_file(path), **tensors}
    safetensors.torch.save_file(tensors, new := path.with_name("new"), metadata)
    new.rename(path)


@each_opener
def test_other_tensors_and_metadata_stay(path, opener):
    mixed_module().save(path)
    early = {"mlp.weight": torch.randn(700, 500), "mask": torch.ones(3, dtype=torch.bool)}
    late = {"step": torch.tensor(5), "none": torch.ones(0, 2), "int8.bias": torch.randn(3).half()}
    add_to_file(path, early, {"licence": "café"})
    module = opener(path)
    add_to_file(path, late, {"added": "after opening"})
    for value in (1, 2):
        module.update("float32", torch.tensor([0]), torch.full((1, 5), float(value)))
        module.save(path)
        expected = {**module.state_dict(), **early, **late}
        torch.testing.assert_close(safetensors.torch.load_file(path), expected, rtol=0, atol=0)
    with safetensors.safe_open(path, "pt") as file:
        assert (file.metadata()["licence"], file.metadata()["added"]) == ("café", "after opening")

    one_column([1]).save(path)
    assert set(safetensors.torch.load_file(path)) == {"t.weight", "t.format", *early, *late}
    with pytest.raises(RuntimeError, match=r"'mlp.weight' that is not a table's"):
        Served({"mlp": one_column([1]).tables["t"]}).save(path)


@each_opener
@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_safetensors_file_without_tables_keeps_its_tensors(path, opener, metadata):
    module, dense = opener(path), {"head.weight": torch.randn(3, 5), "step": torch.tensor(5)}
    safetensors.torch.save_file(dense, new := path.with_name("new"), metadata)
    new.rename(path)
    module.save(path)
    expected = {**module.state_dict(), **dense}
    torch.testing.assert_close(safetensors.torch.load_file(path), expected, rtol=0, atol=0)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata().get("format") == (metadata and "pt")
    assert column_of(Served.open(path), 4) == [0] * 4


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "'t.weight' that is not a table's"),
        ({"opsmith.embeddings.version": "3"}, "format version 3"),
        ({"opsmith.embeddings.version": "1", "opsmith.embeddings.model": "{"}, "damaged"),
    ],
)
def test_a_save_that_could_lose_tensors_is_refused(path, metadata, cause):
    safetensors.torch.save_file({"t.weight": torch.ones(3, 5)}, path, {"a": "b", **metadata})
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match=f"{cause}.* Save under another name"):
        one_column([5]).save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_file_that_safetensors_cannot_read_is_replaced_whole(path):
    for contents in (b"", b"text", path.read_bytes()[:-9]):
        path.write_bytes(contents)
        one_column([5]).save(path)
        assert column_of(Served.open(path), 1) == [5]


@each_opener
def test_links_are_followed_even_to_a_file_that_does_not_exist_yet(path, opener):
    (folder := path.with_name("links")).mkdir()
    (folder / "first").symlink_to("second")
    (folder / "second").symlink_to("../target")
    module = opener(path)
    for value in (1, 2):
        put(module, 0, value)
        module.save(folder / "first")
        assert column_of(Served.open(path.with_name("target")), 1) == [value]
    assert [link.is_symlink() for link in folder.iterdir()] == [True, True]
    (folder / "loop").symlink_to("loop")
    with pytest.raises(RuntimeError, match="loop: cannot examine it: Too many levels"):
        module.save(folder / "loop")


def test_attributes_and_the_access_control_list_stay(path):
    def acl(user):
        entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)

    def attributes():
        return path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}

    try:
        os.setxattr(path, "user.origin", b"run 7")
        os.setxattr(path.parent, "system.posix_acl_default", acl(71))
    except OSError:
        pytest.skip("this file system has no extended attributes")
    for _ in range(2):
        before = attributes()
        one_column([1]).save(path)
        assert attributes() == before
        os.setxattr(path, "system.posix_acl_access", acl(72))


@as_root
@pytest.mark.parametrize(
    ("user", "mode", "owner"),
    [(0, 0o2640, 71), (73, 0o660, 73), (73, 0o644, 73), (71, 0o400, 71), (71, 0o640, None)],
)
def test_no_reader_is_locked_out(user, mode, owner):
    def save():
        os.setgroups([72] if user == 73 else [])
        os.setgid(user)
        os.setuid(user)
        refusal = pytest.raises(RuntimeError, match="owner and group, 71:72")
        with contextlib.nullcontext() if owner else refusal:
            new.save(path)

    new = one_column([2])
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        one_column([1]).save(path := Path(folder, "tables"))
        os.chown(path, 71, 72)
        path.chmod(mode)
        assert status_of(fork(save)) == 0
        assert (path.stat().st_uid, path.stat().st_mode & 0o7777) == (owner or 71, mode)
        assert path.stat().st_gid == (71 if mode == 0o400 else 72)
        assert column_of(Served.open(path), 1) == [2 if owner else 1]


def test_a_killed_save_leaves_nothing(path):
    def save_until_killed():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        large.save(path)

    large, before = one_column([1] * 1000), path.read_bytes()
    assert status_of(fork(save_until_killed)) == -signal.SIGXFSZ
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)
    large.save(path)


@each_opener
def test_threads_lose_no_update_under_any_spelling(path, opener):
    one_column([0] * 50_000).save(path)
    module = opener(path)
    path.with_name("link").symlink_to(path)
    path.with_name("here").symlink_to(".")
    spellings = [path, path.with_name("link"), path.with_name("here") / path.name]

    def count(row):
        for value in range(1, 21):
            put(module, row, value)
            module.save(spellings[row])
            assert column_of(Served.open(path), 3)[row] == value

    path.unlink()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert column_of(Served.open(path), 3) == [20] * 3


@each_file_opener
def test_processes_that_open_update_and_save_lose_nothing(path, opener):
    def count():
        saved = 0
        while saved < 15:
            put(module := opener(path), 0, column_of(module, 1)[0] + 1)
            try:
                module.save(path)
                saved += 1
            except RuntimeError as error:
                if "would undo that" not in str(error):
                    raise

    assert [status_of(child) for child in [fork(count) for _ in range(3)]] == [0] * 3
    assert column_of(Served.open(path), 1) == [45]


@each_file_opener
def test_old_tables_are_not_saved_over_what_a_link_now_leads_to(path, opener):
    (link := path.with_name("current")).symlink_to(path)
    module = opener(link)
    one_column([9]).save(newer := path.with_name("newer"))
    link.unlink()
    link.symlink_to(newer)
    with pytest.raises(RuntimeError, match="would undo that"):
        module.save(link)
    module.save(path)
    assert column_of(Served.open(newer), 1) == [9]


@each_file_opener
@pytest.mark.parametrize("rows", [2, 5000])
def test_a_file_that_is_written_into_while_open_is_refused(path, opener, rows):
    one_column([1] * 5000).save(path)
    os.utime(path, (0, 0))
    module, other = opener(path), path.with_name("other")
    column_of(module, 5000)
    one_column([2] * rows).save(other)
    shutil.copyfile(other, path)
    for use in (lambda m: column_of(m, 5000), lambda m: m.save(other), copy.deepcopy):
        with pytest.raises(RuntimeError, match=r"it was (modified|truncated) while open"):
            use(module)


@each_file_opener
@pytest.mark.parametrize("name", [b"caf\xe9", b"\xed\xa0\x80", b"\xc3\xa9\xc0\xaf", b"x" * 255])
def test_any_bytes_can_name_a_file(tmp_path, opener, name):
    path = tmp_path / os.fsdecode(name)
    with pytest.raises(RuntimeError, match="No such file") as error:
        opener(path)
    assert name.decode(errors="backslashreplace") in str(error.value)
    with pytest.raises(RuntimeError, match="cannot create a file in its folder"):
        one_column([1]).save(path / "tables")
    one_column([1]).save(path)
    (module := opener(path)).save(path)
    assert column_of(copy.deepcopy(module), 1) == [1]
    assert getattr(module, "path", str(path)) == str(path)


@each_file_opener
@pytest.mark.parametrize("another_saves", [False, True])
def test_a_backup_does_not_hide_a_newer_save(path, opener, another_saves):
    module = opener(path)
    for value in (1, 2):
        put(module, 0, value)
        module.save(path.with_name("backup"))
        module.save(path.with_name("second backup"))
        if another_saves and value == 2:
            break
        module.save(path)
    if another_saves:
        put(other := opener(path), 1, 7)
        other.save(path)
        with pytest.raises(RuntimeError, match="would undo that"):
            module.save(path)
    assert column_of(Served.open(path), 2) == ([1, 7] if another_saves else [2, 0])


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: copy.deepcopy(copy.deepcopy(module)),
        Served.share_memory,
    ],
)
def test_a_copy_of_opened_tables_does_not_undo_a_newer_save(path, duplicate):
    path.with_name("link").symlink_to(path)
    stale, current = (duplicate(Served.open(path.with_name("link"))) for _ in "ab")
    for value in (1, 2):
        put(current, 0, value)
        current.save(path)
    put(stale, 1, 7)
    stale.save(path.with_name("elsewhere"))
    for spelling in (path, path.with_name("link")):
        with pytest.raises(RuntimeError, match="would undo that"):
            stale.save(spelling)
    assert column_of(Served.open(path), 2) == [2, 0]
