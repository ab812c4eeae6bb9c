"""Results as aligned text."""

from collections.abc import Mapping
from typing import Any

METRIC_TITLES = {
    "map_50": "mAP",
    "map_50_voc12": "mAP (VOC2012)",
    "map_coco": "COCO AP",
    "corloc": "CorLoc",
    "tag_map": "tag mAP",
    "proposal_recall": "proposal recall",
}


def print_fields(fields: Mapping[str, Any], indent: str = "") -> None:
    """Print the fields that are not None, one per line."""
    shown = {name: value for name, value in fields.items() if value is not None}
    for name, value in shown.items():
        print(f"{indent}{name:<{max(map(len, shown))}}  {value}")


def format_scores(metrics: Mapping[str, Any]) -> dict[str, str]:
    return {
        title: f"{metrics[key]:5.1f}"
        for key, title in METRIC_TITLES.items()
        if metrics.get(key) is not None
    }


def print_dataset_summary(summary: Mapping[str, Any]) -> None:
    from rich.console import Console  # --help does not wait for it
    from rich.table import Column, Table

    counts = "{layout}: {images} images, {untagged} untagged, {images_with_boxes} with boxes\n"
    print(counts.format(**summary))
    by_split = summary["tags_by_split"]
    columns = (Column(split, justify="right") for split in ("all", *by_split))
    table = Table("", *columns, box=None, pad_edge=False)
    table.add_row("(images)", *map(str, [summary["images"], *summary["splits"].values()]))
    for tag, count in summary["tags"].items():
        table.add_row(tag, str(count), *(str(tags.get(tag, 0)) for tags in by_split.values()))
    Console(width=10_000, markup=False, emoji=False).print(table)  # tags stay literal
    for note in summary["notes"]:
        print(f"note: {note}")
