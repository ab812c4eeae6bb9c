import errno
import os
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
from upath import UPath

from wsod import WsodError
from wsod.data import remote_cache
from wsod.data.store import Store

# For each directory on standard input, this creates a store and writes its unfinished blocks.
WRITER_SCRIPT = """
import sys
import numpy as np
from upath import UPath
from wsod.data.store import Store
for line in sys.stdin:
    store = Store(UPath(line.strip()))
    store.create_arrays(3, 2, small=((1,), "float32"), large=((5000,), "float16"))
    for block in store.list_unfinished_blocks():
        store.write_block(block, small=np.ones((len(block), 1)), large=np.ones((len(block), 5000)))
    print("finished", flush=True)
"""


def create_complete_store(directory):
    store = Store(UPath(directory))
    store.create_arrays(2, 2, x=((3,), "float32"))
    store.write_block(range(2), x=np.ones((2, 3)))
    return store


def test_a_store_resumes_and_never_reads_zeros_for_missing_rows(tmp_path):
    store = Store(UPath(tmp_path))
    store.create_arrays(5, 2, x=((3,), "float16"))
    store.write_block(range(2, 4), x=np.zeros((2, 3)))
    store.write_block(range(4, 5), x=np.ones((1, 3)))
    store.create_arrays(5, 2, x=((3,), "float16"))
    assert store.list_unfinished_blocks() == [range(2)]
    assert store.read_rows("x", [4, 2]).tolist() == [[1, 1, 1], [0, 0, 0]]
    with pytest.raises(WsodError, match=r"row 0 .* is not written"):
        store.read_rows("x", [2, 1])
    with pytest.raises(WsodError, match="not finite"):
        store.write_block(range(2), x=np.full((2, 3), np.inf))


def test_a_store_without_arrays_tracks_blocks_and_keeps_other_files(tmp_path):
    (tmp_path / "0.npz").write_text("content")
    store = Store(UPath(tmp_path))
    assert not store.is_complete()
    store.create_arrays(3, 2)
    for block in (range(2), range(2, 3)):
        assert not store.is_complete()
        store.write_block(block)
    assert store.is_complete()
    assert (tmp_path / "0.npz").read_text() == "content"


def test_two_processes_create_and_fill_the_same_store(tmp_path):
    start_writer = partial(
        subprocess.Popen,
        [sys.executable, "-c", WRITER_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    with start_writer() as first, start_writer() as second:
        for attempt in range(40):
            for process in (first, second):
                print(directory := tmp_path / str(attempt), file=process.stdin, flush=True)
            assert first.stdout.readline() == second.stdout.readline() == "finished\n"
            store = Store(UPath(directory))
            assert all((store.read_rows(name, range(3)) == 1).all() for name in ("small", "large"))


@pytest.mark.parametrize("name", ["photos [2024]", "a*?#b", "a|b", "a::b", "a%20b", "caf\udce9"])
def test_the_directory_name_is_literal(tmp_path, name):
    create_complete_store(tmp_path / name)
    assert Store(UPath(tmp_path / name)).read_row("x", 1).tolist() == [1, 1, 1]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("corrupt", [lambda b: b[:-9], lambda b: b"\1" + b[1:], lambda b: b""])
def test_a_damaged_chunk_is_named(tmp_path, corrupt):
    store, file = create_complete_store(tmp_path), tmp_path / "x/c/0/0"
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(WsodError, match="delete that directory"):
        store.read_rows("x", [0])


@pytest.mark.parametrize("name", ["store.json", "x/zarr.json"])
@pytest.mark.parametrize("length", [0, 20, None])
def test_damaged_metadata_is_named_and_repaired_by_create(tmp_path, name, length):
    create_complete_store(tmp_path)
    if length is None:
        (tmp_path / name).unlink()
    else:
        os.truncate(tmp_path / name, length)
    store = Store(UPath(tmp_path))
    with pytest.raises(WsodError, match=f"the store {tmp_path} is damaged"):
        store.read_rows("x", [0])
    store.create_arrays(2, 2, x=((3,), "float32"))
    assert store.is_complete()
    assert store.read_rows("x", [0]).tolist() == [[1, 1, 1]]


def test_a_full_disk_names_the_store(tmp_path, monkeypatch):
    def raise_full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(UPath(tmp_path))
    store.create_arrays(2, 2, x=((3,), "float32"))
    monkeypatch.setattr(os, "replace", raise_full_disk)
    with pytest.raises(WsodError, match=f"{tmp_path} is full"):
        store.write_block(range(2), x=np.ones((2, 3)))
    assert not store.is_complete()


def test_large_rows_are_read_in_any_order(tmp_path):
    store, values = Store(UPath(tmp_path)), np.arange(7 * 5000, dtype=np.float32).reshape(7, -1)
    store.create_arrays(7, 3, x=((5000,), "float32"))
    for block in store.list_unfinished_blocks():
        store.write_block(block, x=values[block])
    for rows in ([], range(7), [6, 0, 2], [2, 0, 0], [4, 3, 5, 1]):
        assert np.array_equal(store.read_rows("x", rows), values[list(rows)])


def test_the_remote_cache_evicts_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("WSOD_CACHE_GB", "0.004")
    monkeypatch.setattr(remote_cache, "_thread_state", threading.local())
    for size in range(50_000, 50_400):
        assert remote_cache.fetch_cached(str(size), partial(bytes, size)) == bytes(size)
    assert remote_cache.fetch_cached("50399", bytes) == bytes(50_399)
    assert remote_cache.fetch_cached("50000", bytes) == b""
    remote_cache._thread_state.connection.close()
    assert 3e6 < (tmp_path / "wsod" / "remote.db").stat().st_size <= 4e6
