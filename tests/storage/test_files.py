import asyncio
import errno
import os
import random
import socket

import pytest
from botocore.exceptions import EndpointConnectionError
from hypothesis import given
from hypothesis import strategies as st
from upath import UPath

from wsod import WsodError
from wsod.errors import raise_input_errors
from wsod.progress import log_notice
from wsod.storage import (
    compute_hash,
    derive_file_name,
    read_bytes,
    read_json,
    resolve_path,
    write_atomic,
)


def test_hashes_match_release_0_5_0():
    assert compute_hash(b"x", {"b": 1, "a": [None, "é"]}) == "e51b7853437d789cf05d5512"


def test_a_file_url_resolves_to_a_local_path(tmp_path):
    assert resolve_path(f"file://{tmp_path}/a [1]") == UPath(tmp_path / "a [1]")


def test_reading_a_fifo_fails_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "tags.csv")
    with pytest.raises(WsodError, match="not a regular file"):
        read_bytes(str(tmp_path / "tags.csv"))


@pytest.mark.parametrize("content", ["", '{"format": 1', "[]", '{"format": "1"}'])
def test_damaged_json_is_named(tmp_path, content):
    (path := UPath(tmp_path / "a.json")).write_text(content)
    with pytest.raises(WsodError, match=r"a\.json is damaged"):
        read_json(path, 1)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_names_the_directory_and_keeps_the_old_file(tmp_path, monkeypatch, code):
    def raise_full_disk(descriptor):
        raise OSError(code, os.strerror(code))

    write_atomic(path := UPath(tmp_path / "file"), "old")
    monkeypatch.setattr(os, "fsync", raise_full_disk)
    with pytest.raises(WsodError, match=f"{tmp_path} is full"):
        write_atomic(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_surrogates_are_escaped(tmp_path, capsys):
    write_atomic(UPath(tmp_path / "file"), "caf\udce9")
    log_notice("[b]caf\udce9")
    assert (tmp_path / "file").read_text() == r"caf\udce9"
    assert capsys.readouterr().err == "[b]caf\\udce9\n"


@given(st.sampled_from("a猫\udce9"), st.integers(0, 254))
def test_derived_file_names_fit_and_stay_distinct(character, length):
    names = [f"directory/{character * length}{digit}" for digit in "01"]
    derived = [derive_file_name(name, ".wsod.jpg") for name in names]
    assert derived[0] != derived[1]
    assert derived[0].startswith("directory/") and derived[0].endswith(".wsod.jpg")
    assert len(os.fsencode(derived[0].removeprefix("directory/"))) <= 255
    if len(os.fsencode(character * length)) <= 245:
        assert derived[0] == f"{names[0]}.wsod.jpg"


def test_a_long_list_of_problems_is_truncated():
    with pytest.raises(WsodError, match=r"^3 problems:\n  a\n  b\n  and 1 more$"):
        raise_input_errors(["a", "b", "c"], max_count=2)


def test_s3_requests_retry_for_over_a_minute(monkeypatch):
    delays, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(delays.append(seconds) or 0))
    monkeypatch.setattr(random, "random", lambda: 0.25)  # the jitter factor of each delay
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unconnected.getsockname()[1]}"
        with pytest.raises(EndpointConnectionError):
            UPath("s3://bucket/file", endpoint_url=url, key="test", secret="test").read_bytes()
    assert 60 < sum(delays) < 600
