"""Discovery of image files, whatever else their directories hold."""

import errno
import os
import shutil
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout_helpers import write_image, write_layout, write_text
from upath import UPath

import wsod
from wsod.data.images import load_image
from wsod.data.layouts import list_images, read_dataset, read_untagged_dataset
from wsod.data.listing import replace_surrogates

EXPECTED_TAGS = {"cat/1.jpg": ("cat",), "dog/2.png": ("dog",)}


@pytest.fixture
def root(tmp_path):
    for index, name in enumerate(EXPECTED_TAGS):
        write_image(tmp_path / "photos [2024]" / name, 100 * index)
    return tmp_path / "photos [2024]"


def read_tags(data):
    return {image.name: image.tags for image in read_dataset(data).images}


def list_names(images):
    return [image.name for image in list_images(images)]


def test_an_existing_path_is_never_a_glob(root):
    write_image(root.with_name("photos 2") / "other.jpg")
    file = write_image(root / "cat" / "a [1].jpg")
    assert list_names(root) == ["cat/1.jpg", "cat/a [1].jpg", "dog/2.png"]
    assert list_names(file) == ["a [1].jpg"]
    assert list_names(f"{root}/*/*.png") == ["dog/2.png"]
    assert len(read_untagged_dataset(root).images) == 3


def test_globs_match_by_depth_and_skip_hidden_files_and_overlays(root):
    for name in ("top.jpg", "__MACOSX/a.jpg", ".cache/a.jpg", "._top.jpg", "top.jpg.wsod.jpg"):
        write_image(root / name)
    assert list_names(f"{root}/*.jpg") == ["top.jpg"]
    assert list_names(f"{root}/**/*.jpg") == ["cat/1.jpg", "top.jpg"]
    with pytest.raises(wsod.WsodError, match="no images"):
        list_images(f"{root}/*.gif")


@pytest.mark.parametrize("layout", ["folders", "voc", "coco", "yolo", "list"])
def test_a_remote_directory_reads_like_a_local_one(scenes, tmp_path, layout):
    local = write_layout(scenes, tmp_path, layout)
    remote = UPath(f"memory://{tmp_path.name}/photos [2024]")
    for file in local.rglob("*.*"):
        (remote / file.relative_to(local).as_posix()).write_bytes(file.read_bytes())
    assert read_tags(remote) == read_tags(local)
    assert load_image(read_dataset(remote).images[0].url).size == (320, 240)


@pytest.mark.parametrize("target", ["..", "../..", ".", "link"])
def test_symlinks_to_a_parent_are_skipped_with_a_note(root, target):
    for class_name in ("cat", "dog"):
        (root / class_name / "link").symlink_to(target)
    assert read_tags(root) == EXPECTED_TAGS
    assert "2 paths are skipped: cat/link" in read_dataset(root).notes[0]


def test_symlinks_are_followed_until_they_form_a_cycle(root, tmp_path):
    write_image(tmp_path / "elsewhere" / "3.jpg", 200)
    (root / "bird").symlink_to(tmp_path / "elsewhere")
    (root / "bird" / "back").symlink_to(root)
    (root / "cat" / "4.jpg").symlink_to(tmp_path / "elsewhere" / "3.jpg")
    assert read_tags(root) == EXPECTED_TAGS | {"bird/3.jpg": ("bird",), "cat/4.jpg": ("cat",)}


def test_special_files_are_skipped_with_a_note(root, monkeypatch, capsys):
    for name in ("cat/fifo.jpg", "tags.csv"):
        os.mkfifo(root / name)
    (root / "dog/device.jpg").symlink_to(os.devnull)
    monkeypatch.chdir(root)  # a socket's path has at most 107 bytes
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket.json")
    assert read_tags(root) == EXPECTED_TAGS
    assert "4 paths are skipped: cat/fifo.jpg" in wsod.inspect(root)["notes"][0]
    assert list_names(f"{root}/*/*.jpg") == ["cat/1.jpg"]
    assert "cat/fifo.jpg (not a regular file)" in capsys.readouterr().err
    for read in (read_dataset, read_untagged_dataset, list_images):
        with pytest.raises(wsod.WsodError, match=r"tags\.csv does not exist"):
            read(root / "tags.csv")


def test_an_unreadable_directory_is_skipped_with_a_note(root, monkeypatch):
    (root / "lost+found").mkdir()
    scandir = os.scandir

    def deny_lost_and_found(path):  # chmod has no effect on tests that run as root
        if str(path).endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_lost_and_found)
    assert read_tags(root) == EXPECTED_TAGS
    assert read_dataset(root).notes == ["1 paths are skipped: lost+found (Permission denied)"]
    with pytest.raises(wsod.WsodError, match="cannot be listed: Permission denied"):
        read_dataset(root / "lost+found")


def test_file_names_that_are_not_utf_8_are_read_as_latin_1(root):
    root = root.rename(root.with_name(os.fsdecode(b"\xe9t\xe9")))
    file = write_image(root / os.fsdecode(b"b\xeate/caf\xe9.jpg"), 200)
    assert read_tags(root) == EXPECTED_TAGS | {"bête/café.jpg": ("bête",)}
    assert list_names(file) == ["café.jpg"]
    assert load_image(list_images(root)[0].url).size == (8, 8)
    assert read_dataset(root).source.endswith("été")

    write_text(root / "tags.csv", "image,tags\ncafé.jpg,cup\n")
    assert read_tags(root) == {"bête/café.jpg": ("cup",)}
    file.write_text("not an image")
    assert "été/bête/café.jpg is corrupt" in wsod.inspect(root, strict=False)["problems"][0]

    shutil.copy(file, file.with_name("café.jpg"))
    with pytest.raises(wsod.WsodError, match=r"café\.jpg' in both UTF-8 and Latin-1"):
        read_dataset(root)


@given(st.binary() | st.text().map(str.encode))
def test_a_file_name_is_encodable_and_independent_of_the_locale(content):
    name = replace_surrogates(content.decode("utf-8", "surrogateescape"))
    assert name.encode().decode() == replace_surrogates(content.decode("ascii", "surrogateescape"))


def test_images_of_unsupported_formats_get_a_note(root):
    for name in ("cat/3.jp2", "cat/4.PPM", "cat/5.psd", "dog/6.NEF"):
        write_image(root / name)
    assert read_tags(root) == EXPECTED_TAGS | {"cat/3.jp2": ("cat",), "cat/4.PPM": ("cat",)}
    assert read_dataset(root).notes[0].endswith("are skipped: cat/5.psd, dog/6.NEF")
