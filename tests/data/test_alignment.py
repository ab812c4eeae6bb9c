from dataclasses import replace

import pytest
from PIL import Image, ImageOps
from scoring_helpers import create_dataset, create_ground_truth, save_image

from wsod.data.alignment import align_ground_truth
from wsod.data.dataset import UNIT_SIZE, ImageRecord
from wsod.data.image_files import ImageFile, scan_image_files


def align_boxes(boxes, recorded_size, image_size):
    """Align one image for each box. Return the boxes that remain, and the notes."""
    images = [ImageRecord(f"{index}.jpg", "", ("a",)) for index in range(len(boxes))]
    ground_truth = {
        image.name: create_ground_truth((box, "a"), size=recorded_size)
        for image, box in zip(images, boxes, strict=True)
    }
    files = [ImageFile("", "jpg", image_size, 1)] * len(images)
    dataset = align_ground_truth(replace(create_dataset(images), ground_truth=ground_truth), files)
    return [truth.boxes[0].tolist() for truth in dataset.ground_truth.values()], dataset.notes


@pytest.mark.parametrize("scale", [0.5, 0.95, 2])
def test_boxes_follow_resized_images(scale):
    boxes, image_size = [[20, 20, 60, 40], [100, 100, 400, 300]], (400 * scale, 300 * scale)
    aligned, [note] = align_boxes(boxes, (400, 300), image_size)
    assert aligned == [pytest.approx([scale * value for value in box]) for box in boxes]
    assert "2 images were resized" in note and "annotated as 400x300" in note


@pytest.mark.parametrize("recorded_size", [(400, 300), (0, 0), (800, 600), (200, 150), (300, 400)])
def test_boxes_that_fit_the_image_are_kept_whatever_size_is_recorded(recorded_size):
    boxes = [[20, 20, 60, 40], [100, 100, 401, 300]]
    assert align_boxes(boxes, recorded_size, (400, 300)) == (boxes, [])


@pytest.mark.parametrize("recorded_size", [(400, 300), (0, 0), (200, 200)])
def test_boxes_that_cannot_be_fitted_are_removed_with_a_note(recorded_size):
    aligned, [note] = align_boxes([[100, 100, 400, 300]], recorded_size, (200, 200))
    assert aligned == []
    assert "1 images are not scored" in note and "0.jpg (200x200)" in note


def test_fractional_boxes_are_scaled_without_a_note():
    assert align_boxes([[0, 0.5, 0.5, 1]], UNIT_SIZE, (40, 20)) == ([[0, 10, 20, 20]], [])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("ignores_exif", [True, False])
@pytest.mark.parametrize("scale", [1, 2])
def test_boxes_follow_exif_rotation(tmp_path, orientation, ignores_exif, scale):
    stored, exif = Image.new("L", (64, 48)), Image.Exif()
    stored.paste(255, (10, 20, 30, 40))
    exif[274] = orientation
    image = save_image(tmp_path, "a.png", stored, "a", exif=exif)
    displayed = ImageOps.exif_transpose(Image.open(image.url))
    annotated = ImageOps.scale(stored if ignores_exif else displayed, scale, Image.NEAREST)
    truth = create_ground_truth((annotated.getbbox(), "a"), size=annotated.size)
    dataset = replace(create_dataset([image]), ground_truth={image.name: truth})
    aligned = align_ground_truth(dataset, scan_image_files([image])).ground_truth[image.name]
    assert aligned.boxes.tolist() == [list(displayed.getbbox())]
