import numpy as np
import pytest
from matplotlib import font_manager, get_data_path
from PIL import Image, ImageFont
from scoring_helpers import create_detections

from wsod.structures.drawing import select_font

BOX = [20, 30, 180, 90]


@pytest.fixture
def bundled_fonts_only(monkeypatch):
    """Hide the system's fonts. Matplotlib's own include no CJK font."""
    manager = font_manager.fontManager
    bundled = [font for font in manager.ttflist if font.fname.startswith(get_data_path())]
    monkeypatch.setattr(manager, "ttflist", bundled)


def draw_label(label):
    detections = create_detections((BOX, 0.9, 0), classes=[label], size=(200, 100))
    return np.asarray(detections.draw(np.zeros((100, 200, 3), np.uint8)))


def test_draw_changes_only_the_box_and_not_its_input():
    image = Image.new("RGB", (200, 100), "gray")
    drawn = create_detections((BOX, 0.9, 0), size=image.size).draw(image)
    rows, columns = np.nonzero((np.asarray(drawn) != np.asarray(image)).any(2))
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx(BOX, abs=1)


@pytest.mark.parametrize("labels", [("é", "ü"), ("猫", "犬"), ("ж", "λ")])
def test_different_non_ascii_labels_are_drawn_differently(bundled_fonts_only, labels):
    assert not np.array_equal(*map(draw_label, labels))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("cafe\u0301", "café"), ("猫 é", "<U+732B> é"), ("caf\udce9", "caf<U+DCE9>")],
)
def test_a_character_that_no_font_has_becomes_its_code_point(bundled_fonts_only, text, expected):
    path, drawn_text = select_font(text)
    assert (ImageFont.truetype(path).getname()[0], drawn_text) == ("DejaVu Sans", expected)


def test_another_font_supplies_a_character_that_dejavu_lacks(bundled_fonts_only):
    path, text = select_font("⌖ 0.90")
    assert ImageFont.truetype(path).getname()[0] != "DejaVu Sans"
    assert text == "⌖ 0.90"


def test_conversions_keep_boxes_scores_and_labels():
    detections = create_detections((BOX, 0.9, 1), ([0, 0, 5, 5], 0.4, 0))
    converted, table = detections.to_supervision(), detections.to_pandas()
    assert list(converted["class_name"]) == table["label"].tolist() == ["dog", "cat"]
    assert converted.confidence.tolist() == table["score"].tolist() == [0.9, 0.4]
    assert converted.xyxy[0].tolist() == table.loc[0, "x1":"y2"].tolist() == BOX
    assert len(create_detections().to_supervision()) == len(create_detections().to_pandas()) == 0
