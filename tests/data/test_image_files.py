import os

import pytest
from scoring_helpers import create_texture, save_image, save_textures

from wsod.data import image_files
from wsod.data.image_files import scan_image_files, try_scan_image_files
from wsod.errors import WsodError


def test_a_scan_keeps_valid_files_and_names_the_others(tmp_path):
    images = save_textures(tmp_path, "aaaaa")
    content = (tmp_path / "000.jpg").read_bytes()
    (tmp_path / "000.jpg").write_bytes(content[: len(content) // 2])
    (tmp_path / "002.jpg").write_text("not an image")
    (tmp_path / "003.jpg").unlink()
    files, problems = try_scan_image_files(images)
    assert {index: file.size for index, file in files.items()} == {1: (160, 120), 4: (160, 120)}
    assert len(problems) == 3
    with pytest.raises(WsodError, match=r"(?s)000.jpg.*truncated.*002.jpg.*003.jpg"):
        scan_image_files(images)


def test_a_change_is_detected_even_with_the_same_size_and_timestamp(tmp_path):
    images = [save_image(tmp_path, "a.bmp", create_texture(1))]
    [before], status = scan_image_files(images), os.stat(images[0].url)
    create_texture(2).save(images[0].url)
    os.utime(images[0].url, ns=(status.st_atime_ns, status.st_mtime_ns))
    [after] = scan_image_files(images)
    assert os.stat(images[0].url).st_size == status.st_size
    assert before.digest != after.digest and before.fingerprint != after.fingerprint


def test_a_second_scan_does_not_decode_again(tmp_path, monkeypatch):
    images = save_textures(tmp_path, "aa")
    expected = scan_image_files(images)
    monkeypatch.setattr(image_files, "decode_pixels", lambda *_: pytest.fail("decoded twice"))
    assert scan_image_files(images) == expected


def test_a_stored_scan_spares_the_next_process_all_but_the_changed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(image_files, "MIN_STORED_IMAGE_COUNT", 3)
    decoded, decode_pixels = [], image_files.decode_pixels

    def decode_and_count(*arguments):
        decoded.append(arguments)
        return decode_pixels(*arguments)

    def scan_as_new_process():
        decoded.clear()
        monkeypatch.setattr(image_files, "_files_by_digest", {})
        return scan_image_files(images), len(decoded)

    monkeypatch.setattr(image_files, "decode_pixels", decode_and_count)
    images = save_textures(tmp_path, "aaa")
    expected, _ = scan_as_new_process()
    assert scan_as_new_process() == (expected, 0)
    create_texture(9).save(images[0].url)
    changed, decoded_count = scan_as_new_process()
    assert (changed[0] != expected[0], changed[1:], decoded_count) == (True, expected[1:], 1)
    [stored] = tmp_path.glob("cache/scans/*")
    os.truncate(stored, 40)
    assert scan_as_new_process() == (changed, 3)
