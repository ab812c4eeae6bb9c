import hashlib
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

import wsod
from wsod.data.cards import CARDS


@pytest.fixture
def served_archives(scenes, tmp_path, monkeypatch):
    """The voc2007 card, pointed at a local server that has archives in the official layout."""
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "home"))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    card, archives = yaml.safe_load(CARDS["voc2007"].read_text()), []
    for archive, split in zip(card["archives"], ("trainval", "test"), strict=True):
        archives.append(file := tmp_path / archive["url"].rpartition("/")[2])
        split_file = scenes / "ImageSets" / "Main" / f"{split}.txt"
        members = [
            path for name in split_file.read_text().split() for path in scenes.glob(f"*/{name}.*")
        ]
        with tarfile.open(file, "w") as tar:
            for member in (split_file, *members):
                tar.add(member, f"VOCdevkit/VOC2007/{member.relative_to(scenes)}")
        archive["url"] = f"http://127.0.0.1:{server.server_port}/{file.name}"
        archive["checksum"] = f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}"
    (tmp_path / "voc2007.yaml").write_text(yaml.safe_dump(card))
    monkeypatch.setitem(CARDS, "voc2007", tmp_path / "voc2007.yaml")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield archives
    server.shutdown()
    server.server_close()


def test_a_card_downloads_once(served_archives, scenes, capsys):
    assert wsod.inspect("voc2007") == wsod.inspect(scenes)
    assert "download" in capsys.readouterr().err
    for archive in served_archives:
        archive.unlink()
    assert wsod.inspect("voc2007")["images"] == 23


def test_a_bad_download_is_rejected_and_completed_ones_are_cached(served_archives):
    content = served_archives[1].read_bytes()
    served_archives[1].write_bytes(content[:-512])
    with pytest.raises(wsod.WsodError, match=r"VOCtest.*checksum"):
        wsod.inspect("voc2007")
    served_archives[1].unlink()
    with pytest.raises(wsod.WsodError, match=r"could not download.*VOCtest.*404"):
        wsod.inspect("voc2007")
    served_archives[0].unlink()
    served_archives[1].write_bytes(content)
    assert wsod.inspect("voc2007")["splits"] == {"test": 6, "trainval": 17}
