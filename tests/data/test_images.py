import io
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from wsod import WsodError
from wsod.data.images import (
    FORMATS,
    MIN_DECODED_SIDE,
    THUMBNAIL_SIDE,
    decode_image,
    load_image,
)

GRAY = np.add.outer(np.arange(24) * 4, np.arange(40) * 4).astype(np.uint8)
RGB = np.dstack([GRAY, GRAY[::-1], 255 - GRAY])
LARGE_XMP = PngImagePlugin.PngInfo()
LARGE_XMP.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 250_000, zip=True)


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, image_format, **options
    )
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "expected", "tolerance"),
    [
        (encode_image(RGB, "PNG"), RGB, 0),
        (encode_image(RGB, "BMP"), RGB, 0),
        (encode_image(RGB, "JPEG2000"), RGB, 0),
        (encode_image(RGB, "PPM"), RGB, 0),
        (encode_image(RGB, "PNG", pnginfo=LARGE_XMP), RGB, 0),
        (encode_image(RGB, "TIFF"), RGB, 0),
        (encode_image(RGB, "WEBP", lossless=True), RGB, 0),
        (encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=98), RGB, 2),
        (encode_image(Image.fromarray(RGB).quantize(), "PNG"), RGB, 4),
        (encode_image(np.dstack([RGB, np.full_like(GRAY, 255)]), "PNG"), RGB, 0),
        (encode_image(np.dstack([RGB, np.zeros_like(GRAY)]), "PNG"), np.full_like(RGB, 255), 0),
        (encode_image(GRAY, "PNG"), np.dstack([GRAY] * 3), 0),
        (encode_image(GRAY.astype(np.uint16) * 257, "PNG"), np.dstack([GRAY] * 3), 0),
        (encode_image(GRAY.astype(np.float32) / 255, "TIFF"), np.dstack([GRAY] * 3), 0),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_every_format_and_mode_gives_the_same_pixels(content, expected, tolerance):
    decoded = decode_image(content, "named.jpg")
    assert decoded.size == (40, 24)
    assert np.abs(decoded.rgb.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied(image_format):
    exif = Image.Exif()
    exif[274] = 6
    content = encode_image(np.rot90(RGB), image_format, exif=exif)
    decoded = decode_image(content, "rotated")
    assert decoded.size == (40, 24)
    assert np.abs(decoded.rgb.astype(int) - RGB).mean() < 4


@pytest.mark.parametrize("image_format", ["JPEG", "BMP"])
@pytest.mark.parametrize(
    ("min_side", "height"), [(MIN_DECODED_SIDE, 1500), (336, 375), (THUMBNAIL_SIDE, 47)]
)
def test_a_large_image_is_downscaled_and_reports_its_full_size(image_format, min_side, height):
    decoded = decode_image(
        encode_image(Image.new("RGB", (4000, 3000), "red"), image_format), "large", min_side
    )
    assert (decoded.size, len(decoded.rgb)) == ((4000, 3000), height)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "corrupt"),
        (b"<html>Not found</html>", "corrupt"),
        (encode_image(np.tile(RGB, (9, 9, 1)), "JPEG")[:-900], "truncated"),
        (encode_image(Image.new("1", (12000, 11000)), "PNG"), "120 megapixels"),
        (encode_image(Image.new("1", (20000, 20000)), "PNG"), "120 megapixels"),
    ],
    ids=["empty", "text", "truncated", "large", "huge"],
)
@pytest.mark.parametrize("min_side", [MIN_DECODED_SIDE, THUMBNAIL_SIDE])
def test_bad_files_are_rejected_by_name(content, cause, min_side):
    with pytest.raises(WsodError, match=f"bad.jpg.*{cause}"):
        decode_image(content, "bad.jpg", min_side)


@pytest.mark.parametrize("image_format", FORMATS)
@pytest.mark.parametrize("kept_fraction", [0.02, 0.5, 0.95])
def test_a_truncated_file_fails_even_at_thumbnail_size(image_format, kept_fraction):
    content = encode_image(
        np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype="u1"), image_format
    )
    assert decode_image(content, "whole", THUMBNAIL_SIDE).size == (200, 150)
    with pytest.raises(WsodError, match="partial is corrupt"):
        decode_image(content[: int(kept_fraction * len(content))], "partial", THUMBNAIL_SIDE)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("expected", [np.dstack([GRAY]), RGB], ids=["gray", "color"])
def test_16_bit_files_are_scaled_by_the_bit_depth_of_their_data(suffix, bit_depth, expected):
    samples = (expected * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)
    _, content = cv2.imencode(suffix, np.flip(samples, axis=2))  # OpenCV takes BGR
    assert np.abs(decode_image(content.tobytes(), "deep").rgb.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_12_bit_data_with_alpha_is_scaled_and_composited(suffix, opaque):
    alpha, expected = np.full(GRAY.shape, opaque), RGB.copy()
    alpha[0], expected[0] = 0, 255
    bgra = np.dstack([(np.flip(RGB, axis=2) * (4095 / 255)).round(), alpha]).astype(np.uint16)
    content = cv2.imencode(suffix, bgra)[1].tobytes()
    assert np.abs(decode_image(content, "deep").rgb.astype(int) - expected).max() <= 1


def test_12_bit_color_follows_exif_rotation():
    exif = Image.Exif()
    exif[274] = 6
    bgr = (np.rot90(np.flip(RGB, axis=2)) * (4095 / 255)).round().astype(np.uint16)
    metadata = np.frombuffer(exif.tobytes().removeprefix(b"Exif\0\0"), np.uint8)
    _, content = cv2.imencodeWithMetadata(".png", bgr, [cv2.IMAGE_METADATA_EXIF], [metadata])
    assert np.abs(decode_image(content.tobytes(), "deep").rgb.astype(int) - RGB).max() <= 1


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1.01, 1e30, -9999])
@pytest.mark.parametrize("white", [1, 255, 4095])
def test_one_outlier_does_not_change_the_other_pixels_of_a_float_tiff(outlier, white):
    samples = GRAY.astype(np.float32) * (white / 255)
    samples[0, 0] = outlier
    rgb = decode_image(encode_image(samples, "TIFF"), "float").rgb
    assert np.array_equal(rgb[1:], np.dstack([GRAY] * 3)[1:])


def test_an_oversized_file_is_rejected_without_being_read(tmp_path):
    with (file := tmp_path / "slide.ppm").open("wb") as stream:
        stream.write(b"P5 20000 10000 255\n")
        stream.truncate(20000 * 10000)
    tracemalloc.start()
    with pytest.raises(WsodError, match=r"slide.ppm.*120 megapixels"):
        load_image(file)
    _, peak_byte_count = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_byte_count < 20 * 10**6


def test_arrays_must_be_uint8():
    with pytest.raises(WsodError, match="uint8"):
        load_image(RGB / 255)
