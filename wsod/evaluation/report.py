"""``report.html``: one self-contained file, with no scripts and no external links."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader

from wsod.data.dataset import Dataset
from wsod.data.images import encode_jpeg
from wsod.evaluation.error_analysis import ERROR_TYPES
from wsod.evaluation.figures import plot_score_curves, to_data_url
from wsod.evaluation.metrics import RunMetrics
from wsod.evaluation.visualization import draw_detection_samples
from wsod.structures.detections import Detections

GALLERY_SIZE = 24
TEMPLATES = Environment(
    loader=PackageLoader("wsod.evaluation", ""), autoescape=True, trim_blocks=True
)


def render_report(
    dataset: Dataset,
    metrics: RunMetrics,
    predictions: Sequence[Detections],
    *,
    name: str,
    recipe: str,
    settings: Mapping[str, Any],
    min_score: float,
    history: Sequence[Mapping[str, float]],
    seconds: Mapping[str, float],
) -> str:
    """Return the HTML. ``predictions`` are for the test split, or else for the training split."""
    shown = metrics.test or metrics.train
    images = dataset.get_split_images(shown.split)
    thumbnails = draw_detection_samples(dataset, shown.split, predictions, min_score, GALLERY_SIZE)
    losses = {
        term: {entry["step"]: entry[term] for entry in history}
        for term in (history[0] if history else ())
        if term != "step"
    }
    html = TEMPLATES.get_template("report.html").render(
        name=name,
        recipe=recipe,
        dataset=dataset,
        settings=settings,
        min_score=min_score,
        seconds=seconds,
        metrics=metrics,
        shown=shown,
        error_types=ERROR_TYPES,
        loss_curves=plot_score_curves({"loss": losses}, y_scale="log") if losses else None,
        gallery=[(images[i], to_data_url(encode_jpeg(image))) for i, image in thumbnails.items()],
    )
    return html.encode(errors="backslashreplace").decode()  # file names may not be valid UTF-8
