"""The folder of the cache: damaged entries, permissions, concurrent use and its limits."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import polyacc
from polyacc.jit.call.variants import WORKER
from polyacc.jit.store import folder as files
from polyacc.jit.store.folder import Folder
from tests.jit.cache.test_cache import add
from tests.support.compare import Pair, floats

pytestmark = pytest.mark.filterwarnings("error::numba.NumbaWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYACC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


DAMAGES = {
    "empty": lambda content: b"",
    "half a header": lambda content: content[:20],
    "truncated": lambda content: content[:-1],
    "extended": lambda content: content + b"\0",
    "flipped bit": lambda content: content[:50] + bytes([content[50] ^ 1]) + content[51:],
    "other version": lambda content: content[:8] + (files.VERSION + 1).to_bytes(4, "little") + content[12:],
    "other format": lambda content: pickle.dumps(1),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_not_unpickled(damage, folder):
    shelf = files.CacheNamespace("owner", Folder(folder))
    assert shelf.fetch("label", lambda: "old" * 9) == shelf.fetch("label", pytest.fail)
    (file,) = folder.iterdir()
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    with mock.patch.object(pickle, "loads", side_effect=AssertionError):
        assert shelf.fetch("label", lambda: "new") == "new"
    assert shelf.fetch("label", pytest.fail) == "new"


def test_entries_under_each_others_names_are_compiled_again(folder):
    arguments = floats(9), floats(9, seed=1)
    Pair(add, "emulate", cache=True).offloads(*arguments)
    entries = sorted(folder.iterdir())
    contents = [file.read_bytes() for file in entries]
    for file, content in zip(entries, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)
    with mock.patch.object(WORKER, "build", wraps=WORKER.build) as build:
        Pair(add, "emulate", cache=True).offloads(*arguments)
        Pair(add, "emulate", cache=True).offloads(*arguments)
    assert build.call_count == 1


def test_a_folder_that_cannot_be_made_is_fine(folder):
    folder.write_text("a file is in the way")
    assert Pair(add, "emulate", cache=True).offloads(floats(9), floats(9, seed=1))


def test_a_read_only_folder_is_read(folder):
    Folder(folder).write("old", b"1")
    refusal = mock.Mock(side_effect=PermissionError)
    with mock.patch("os.utime", refusal), mock.patch("os.replace", refusal):
        Folder(folder).write("new", b"2")
        assert [Folder(folder).read(name) for name in ("old", "new")] == [b"1", None]
    assert len(list(folder.iterdir())) == 1


def test_readers_see_whole_entries_while_others_write(folder):
    def write_and_read(k):
        Folder(folder).write("key", bytes([k]) * 100_000)
        return Folder(folder).read("key")

    with ThreadPoolExecutor(8) as pool:
        assert all(len(set(read)) == 1 for read in pool.map(write_and_read, range(64)))
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("limit, value", [("MOST_FILES", 3), ("MOST_BYTES", 3500)])
def test_the_entries_that_were_used_last_are_kept(limit, value, folder, monkeypatch):
    monkeypatch.setattr(files, limit, value)
    cache = Folder(folder)
    for age, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(cache._file(name), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert [name for name in "abcd" if cache.read(name)] == ["a", "c", "d"] and (folder / "notes.txt").exists()


def test_where_the_folder_is(folder, monkeypatch, tmp_path):
    polyacc.jit(lambda: 1)()
    assert not folder.exists()
    monkeypatch.delenv("POLYACC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Folder.configured().path == tmp_path / "polyacc"
    with pytest.raises(TypeError, match="`cache` must be True or False"):
        polyacc.jit(cache="yes")
