"""Serialization of detections as COCO, VOC and YOLO text, and of tables as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from posixpath import basename
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from wsod.structures.detections import Detections

GENERATOR_MARKER = "Model-labelled by wsod"  # tells the readers that a file is not ground truth


def format_detections(classes: Sequence[str], images: Iterable[tuple[str, Detections]]) -> str:
    """Format (file name, detections) pairs as COCO, with image and category ids from 1."""
    categories = dict(enumerate(classes, 1))
    numbered_images = ((image_id, *image) for image_id, image in enumerate(images, 1))
    return format_coco(categories, list(categories), numbered_images)


def format_coco(
    categories: Mapping[Any, str],
    category_ids: Sequence[Any],
    images: Iterable[tuple[Any, str, Detections]],
) -> str:
    """Format (image id, file name, detections). ``category_ids`` has each model class's id."""
    image_entries = []
    annotation_texts: list[str] = []
    for image_id, file_name, detections in images:
        width, height = detections.size
        image_entries.append(
            {"id": image_id, "file_name": file_name, "width": width, "height": height}
        )
        for (x1, y1, x2, y2), class_id, score in zip(
            detections.boxes.astype(float).round(2).tolist(),
            detections.class_ids,
            detections.scores.tolist(),
            strict=True,
        ):
            box_width, box_height = round(x2 - x1, 2), round(y2 - y1, 2)
            annotation = {
                "id": len(annotation_texts) + 1,
                "image_id": image_id,
                "category_id": category_ids[class_id],
                "bbox": [x1, y1, box_width, box_height],
                "area": round(box_width * box_height, 2),
                "score": score,
                "iscrowd": 0,
            }
            annotation_texts.append(json.dumps(annotation))  # text takes far less memory
    header = json.dumps(
        {
            "info": {"description": GENERATOR_MARKER},
            "images": image_entries,
            "categories": [{"id": key, "name": name} for key, name in categories.items()],
        }
    )
    return f'{header[:-1]}, "annotations": [{", ".join(annotation_texts)}]}}\n'


def format_voc(image_name: str, detections: Detections, classes: Sequence[str]) -> str:
    width, height = detections.size
    objects = ""
    for box, class_id, score in zip(
        detections.boxes, detections.class_ids, detections.scores, strict=True
    ):
        xmin, ymin = np.minimum(box[:2].round() + 1, (width - 1, height - 1)).clip(1).astype(int)
        # Readers differ by one on xmax and ymax. Rounded up, they are within a pixel for both.
        xmax, ymax = np.maximum(np.ceil(box[2:]), (xmin + 1, ymin + 1)).astype(int)
        objects += f"""
  <object>
    <name>{_escape_xml(classes[class_id])}</name>
    <difficult>0</difficult>
    <score>{score:.3f}</score>
    <bndbox>
      <xmin>{xmin}</xmin>
      <ymin>{ymin}</ymin>
      <xmax>{xmax}</xmax>
      <ymax>{ymax}</ymax>
    </bndbox>
  </object>"""
    return f"""<annotation>
  <filename>{_escape_xml(basename(image_name))}</filename>
  <source>
    <annotation>{GENERATOR_MARKER}</annotation>
  </source>
  <size>
    <width>{width}</width>
    <height>{height}</height>
    <depth>3</depth>
  </size>{objects}
</annotation>
"""


def _escape_xml(text: str) -> str:
    return escape(re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text))  # XML cannot represent these


def format_yolo(detections: Detections, category_ids: Sequence[int]) -> str:
    boxes = detections.boxes.astype(float) / np.tile(detections.size, 2)
    return "".join(
        f"{category_ids[class_id]} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} "
        f"{x2 - x1:.6f} {y2 - y1:.6f}\n"
        for class_id, (x1, y1, x2, y2) in zip(detections.class_ids, boxes, strict=True)
    )


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(map(_escape_formula, columns))
    writer.writerows(map(_escape_formula, map(row.get, columns)) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
