"""Drawing of boxes and captions on an image."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

REFERENCE_SIDE = 500  # lines and text grow in proportion on larger images
LINE_WIDTH, FONT_SIZE = 2, 12


class StyledBox(NamedTuple):
    box: np.ndarray  # [4]: x1 y1 x2 y2, as fractions of the image
    color: str
    caption: str = ""


def draw_boxes(image: Image.Image, boxes: Sequence[StyledBox]) -> Image.Image:
    """Draw on ``image`` in place, with the first box on top, and return it."""
    canvas, scale = ImageDraw.Draw(image), max(max(image.size) / REFERENCE_SIDE, 1)
    line_width = round(LINE_WIDTH * scale)
    for box, color, caption in reversed(boxes):
        corners = (box.clip(0, 1) * (np.array(image.size * 2) - 1)).tolist()
        canvas.rectangle(corners, outline="black", width=line_width + 1)  # for contrast
        canvas.rectangle(corners, outline=color, width=line_width)
        if caption:
            font_path, text = select_font(f" {caption} ")
            font, origin = ImageFont.truetype(font_path, FONT_SIZE * scale), corners[:2]
            canvas.rectangle([*origin, *canvas.textbbox(origin, text, font)[2:]], color)
            canvas.text(origin, text, "black", font)
    return image


def select_font(text: str) -> tuple[str, str]:
    """Return the path of a font and the text to draw with it.

    DejaVu Sans is tried first, then each installed font. If none has every glyph, the text is in
    DejaVu Sans, with each missing character as its code point, such as ``<U+732B>``.
    """
    text = unicodedata.normalize("NFC", text)
    default_path = font_manager.findfont("DejaVu Sans")
    # Matplotlib's Last Resort font maps every code point to a placeholder box.
    fonts = (font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name)
    for path in (default_path, *sorted(font.fname for font in fonts)):
        if _load_characters(path).issuperset(text):
            return path, text
    missing = set(text) - _load_characters(default_path)
    return default_path, text.translate({ord(char): f"<U+{ord(char):04X}>" for char in missing})


@cache
def _load_characters(font_path: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, font_manager.get_font(font_path).get_charmap()))
    except OSError:  # Matplotlib's cached font list outlives an uninstalled font
        return frozenset()
