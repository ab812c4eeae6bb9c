"""Synthetic scenes, to try the pipeline without data: ``python -m wsod.data.scenes DIRECTORY``.

They are written in the VOC layout. As with any data set, their boxes are used only for evaluation.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

WIDTH, HEIGHT = 320, 240
CLASSES = ("ball", "crate", "star", "tree")
SPRITE_SIDE = 200
MIN_GAP = 12  # pixels between two objects


def _draw_sprite(name: str, rng: np.random.Generator) -> Image.Image:
    def jitter_color(*color: int) -> tuple[int, ...]:
        return tuple(np.clip(color + rng.integers(-25, 26, 3), 0, 255).tolist())

    sprite = Image.new("RGBA", (SPRITE_SIDE, SPRITE_SIDE))
    draw, bounds = ImageDraw.Draw(sprite), (0, 0, SPRITE_SIDE - 1, SPRITE_SIDE - 1)
    if name == "ball":
        colors, start_angle = (
            (jitter_color(220, 40, 40), jitter_color(245, 245, 245)),
            int(rng.integers(60)),
        )
        for index in range(6):
            angle = start_angle + 60 * index
            draw.pieslice(bounds, angle, angle + 60, colors[index % 2])
        draw.ellipse(bounds, outline="black", width=4)
    elif name == "crate":
        plank_color = jitter_color(90, 55, 25)
        draw.rectangle(bounds, jitter_color(185, 130, 70), plank_color, 16)
        draw.line(
            [(0, 0), (SPRITE_SIDE, SPRITE_SIDE), (0, SPRITE_SIDE), (SPRITE_SIDE, 0)],
            plank_color,
            14,
        )
    elif name == "star":
        angles = np.arange(10) * np.pi / 5 + rng.random()
        points = 100 + np.tile([99, 50], 5)[:, None] * np.c_[np.sin(angles), np.cos(angles)]
        draw.polygon(
            points.ravel().tolist(), jitter_color(250, 210, 30), jitter_color(170, 100, 0), 5
        )
    else:
        draw.rectangle((85, 160, 115, 199), jitter_color(100, 60, 30))
        for top, half_width in ((80, 95), (40, 75), (0, 55)):
            corners = [(100, top), (100 - half_width, top + 90), (100 + half_width, top + 90)]
            draw.polygon(corners, jitter_color(25, 120, 45), "black", 3)
    return sprite.crop(sprite.getbbox())


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[str, list[int]]]]:
    """Return an image of two or three objects, and each object's class and box."""
    background = rng.integers(110, 200, 3) + rng.integers(-30, 30, (4, 5, 3))
    scene = Image.fromarray(background.astype(np.uint8)).resize(
        (WIDTH, HEIGHT), Image.Resampling.BICUBIC
    )
    objects: list[tuple[str, list[int]]] = []
    object_count = rng.integers(2, 4)
    for _ in range(100):
        name, side = str(rng.choice(CLASSES)), int(rng.integers(60, 120))
        x, y = int(rng.integers(WIDTH - side)), int(rng.integers(HEIGHT - side))
        if all(
            max(x1 - x - side, x - x2, y1 - y - side, y - y2) > MIN_GAP
            for _, (x1, y1, x2, y2) in objects
        ):
            sprite = _draw_sprite(name, rng)
            sprite.thumbnail((side, side))
            scene.paste(sprite, (x, y), sprite)
            objects.append((name, [x, y, x + sprite.width, y + sprite.height]))
        if len(objects) == object_count:
            break
    return scene.filter(ImageFilter.GaussianBlur(0.5)), objects


def write_scenes(directory: Path, train: int = 80, test: int = 30, seed: int = 0) -> Path:
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    names = [f"generated-{index:05}" for index in range(train + test)]
    for index, name in enumerate(names):
        scene, objects = draw_scene(np.random.default_rng([seed, index]))
        scene.save(directory / f"JPEGImages/{name}.jpg", quality=90)
        elements = "".join(
            f"<object><name>{label}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for label, (x1, y1, x2, y2) in objects
        )
        (directory / f"Annotations/{name}.xml").write_text(f"<annotation>{elements}</annotation>")
    for split, members in (("trainval", names[:train]), ("test", names[train:])):
        (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(members))
    return directory


if __name__ == "__main__":
    print(f"Generated scenes of {', '.join(CLASSES)} are in {write_scenes(Path(sys.argv[1]))}")
