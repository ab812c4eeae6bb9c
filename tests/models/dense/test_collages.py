"""Collages and copy-paste augmentation, on images of one red square."""

from copy import replace

import numpy as np
import pytest
from architecture_helpers import create_context, repeat_labels
from conftest import DENSE_SETTINGS
from PIL import Image

from wsod.models.dense.job import create_dense_job

SQUARE = [1 / 8, 1 / 6, 1 / 2, 2 / 3]
IMAGE_COUNT = 6


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares")
    for index in range(IMAGE_COUNT):
        image = Image.new("RGB", (160, 120), (0, 0, index))
        image.paste((255, 0, 0), (20, 20, 80, 80))
        image.save(directory / f"{index}.png")
    rows = "".join(f"\n{index}.png,red,trainval" for index in range(IMAGE_COUNT))
    (directory / "tags.csv").write_text(f"image,tags,split{rows}")
    return directory


def create_job(data, output_directory, overrides, boxes=(SQUARE,)):
    labels = repeat_labels(boxes, IMAGE_COUNT)
    context = create_context(data, output_directory, DENSE_SETTINGS | overrides)
    return create_dense_job(context, labels, labels)


def test_boxes_stay_on_their_objects(squares, tmp_path):
    job = create_job(squares, tmp_path, {"retrain.layers": 1, "train.batch": 30})
    pixels, targets = job.load_batch(0)
    assert targets.box_owner_ids.max() > 0, "no instance was pasted"
    for rgb, boxes, weights in zip(pixels.numpy(), targets.boxes, targets.box_weights, strict=True):
        is_red = rgb[..., 0] > 128
        is_covered = np.zeros_like(is_red)
        for box in boxes[weights > 0].numpy() * (is_red.shape[::-1] * 2):
            x1, y1, x2, y2 = box.round().astype(int)
            assert is_red[y1:y2, x1:x2].mean() > 0.5
            is_covered[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
        assert not (is_red & ~is_covered).any()


def test_collage_depends_on_its_index_and_the_seed_alone(squares, tmp_path):
    composer = create_job(squares, tmp_path, {"retrain.layers": 1}).composer
    images = [composer.compose_collage(index)[0] for index in range(4)]
    assert np.array_equal(replace(composer).compose_collage(3)[0], images[3])
    assert not np.array_equal(images[2], images[3])
    assert not np.array_equal(replace(composer, seed=1).compose_collage(3)[0], images[3])


@pytest.mark.parametrize(("flip", "expected_directions"), [(True, {-1, 1}), (False, {1})])
def test_tiles_are_flipped_only_with_train_flip(squares, tmp_path, flip, expected_directions):
    composer = create_job(squares, tmp_path, {"retrain.layers": 1, "train.flip": flip}).composer
    frames = [composer.compose_collage(index)[2].tile_frames[0] for index in range(20)]
    assert {np.sign(x2 - x1) for x1, _, x2, _ in frames} == expected_directions


@pytest.mark.parametrize("flip", [True, False])
def test_pasted_instances_are_flipped_only_with_train_flip(tmp_path, flip):
    """The square's green rises from left to right, so a fall within it marks a flip."""
    for index in range(IMAGE_COUNT):
        rgb = np.full((120, 160, 3), (0, 0, index), np.uint8)
        rgb[20:80, 20:80, 0], rgb[20:80, 20:80, 1] = 255, np.linspace(0, 255, 60)
        Image.fromarray(rgb).save(tmp_path / f"{index}.png")
    rows = "".join(f"\n{index}.png,red,trainval" for index in range(IMAGE_COUNT))
    (tmp_path / "tags.csv").write_text(f"image,tags,split{rows}")
    overrides = {"retrain.layers": 1, "retrain.pastes": 1, "train.flip": flip}
    composer, directions = create_job(tmp_path, tmp_path / "out", overrides).composer, set()
    for rgb, pasted, collage in map(composer.compose_collage, range(200)):
        left, _, right, _ = collage.tile_frames[0]
        if (left, right) == (0, 1) and len(pasted):  # one tile, which is not flipped itself
            x1, y1, x2, y2 = (pasted.boxes[0] * (rgb.shape[1::-1] * 2)).astype(int)
            green = rgb[(y1 + y2) // 2, x1:x2, 1].astype(int)
            directions.add(np.sign(green[2 * len(green) // 3] - green[len(green) // 3]))
    assert directions == ({-1, 1} if flip else {1})


def test_collages_and_images_keep_more_than_48_boxes(squares, tmp_path):
    corners = np.mgrid[:8, :8].reshape(2, -1).T / 8
    boxes = np.hstack([corners, corners + 0.1])
    job = create_job(squares, tmp_path, {"retrain.pastes": 0, "train.batch": 12}, boxes)
    box_counts = (job.load_batch(0)[1].box_weights > 0).sum(1)
    assert set(box_counts.tolist()) == {64, 4 * 64}
