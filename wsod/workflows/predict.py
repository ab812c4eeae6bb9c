"""``wsod predict``: a COCO file of detections, and optionally the images with their boxes."""

from collections.abc import Iterator

from wsod.data.dataset import ImageRecord
from wsod.data.images import encode_jpeg
from wsod.data.writers import format_detections
from wsod.models.detector import Detector
from wsod.progress import show_progress
from wsod.storage.outputs import Outputs
from wsod.structures.detections import Detections


def write_predictions(
    detector: Detector,
    images: list[ImageRecord],
    outputs: Outputs,
    *,
    file_name: str,
    drawing_names: dict[str, str],
    min_score: float | None,
) -> None:
    """``drawing_names`` has the output name of each image that is to be drawn."""

    def predict_images() -> Iterator[tuple[str, Detections]]:
        predictions = detector.stream((image.url for image in images), min_score)
        with show_progress("predict", len(images)) as advance:
            for image, detections in zip(images, predictions, strict=True):
                if name := drawing_names.get(image.name):
                    outputs.write_file(name, encode_jpeg(detections.draw(image.url)), durable=False)
                advance(1)
                yield image.name, detections

    outputs.write_file(file_name, format_detections(detector.classes, predict_images()))
