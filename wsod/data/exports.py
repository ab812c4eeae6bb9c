"""Export of a data set's labels as COCO, VOC or YOLO, with the user's own names and ids."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import yaml
from upath import UPath

from wsod.data.dataset import Dataset, format_names, match_class_names
from wsod.data.readers.path_resolver import remove_suffix
from wsod.data.readers.yolo import get_label_path
from wsod.data.writers import GENERATOR_MARKER, format_coco, format_voc, format_yolo
from wsod.errors import WsodError, raise_input_errors
from wsod.storage import derive_file_name
from wsod.storage.outputs import Outputs, read_receipt
from wsod.structures.detections import Detections

FILE_SUFFIXES = {"coco": ".json", "voc": ".xml", "yolo": ".txt"}


class LabelExport:
    """The files of one export. Claim ``patterns`` in ``directory``, then call ``write_labels``."""

    def __init__(self, dataset: Dataset, out: UPath, format: str) -> None:
        if format not in FILE_SUFFIXES:
            raise WsodError(
                f"there is no format '{format}': choose one of {', '.join(FILE_SUFFIXES)}"
            )
        self.dataset, self.format = dataset, format
        self.directory, self.review_name, coco_name = out, "review.csv", "annotations.json"
        if out.suffix.lower() == ".json":
            if format != "coco":
                raise WsodError(f"{format} labels are a directory, so --out cannot be {out.name}")
            self.directory, coco_name = out.parent, out.name
            self.review_name = derive_file_name(out.stem, ".review.csv")

        self._names, self._obsolete_names = [coco_name], []
        if format != "coco":
            self._reject_annotation_directory()
            self._names = self._choose_label_names()
            # Files of images that have left the data set would keep outdated class ids.
            self._obsolete_names = sorted(
                name
                for name in read_receipt(out).keys() - self._names
                if name.endswith(FILE_SUFFIXES[format])
            )
        if format == "yolo":
            # It is removed first and written last, so it never describes older label files.
            self._obsolete_names.insert(0, "data.yaml")
            self._names.append("data.yaml")
        self.patterns = [self.review_name, *self._obsolete_names, *self._names]

    def write_labels(
        self, outputs: Outputs, detections: Sequence[Detections], review_csv: str
    ) -> None:
        """Write one ``Detections`` for each image of the data set, and the review table."""
        categories, category_ids = self._assign_category_ids(detections)
        if self.format == "coco":
            images = zip(self._identify_coco_images(), detections, strict=True)
            texts = [format_coco(categories, category_ids, ((*i, d) for i, d in images))]
        elif self.format == "voc":
            classes = [categories.get(key, "") for key in category_ids]
            texts = [
                format_voc(image.name, image_detections, classes)
                for image, image_detections in zip(self.dataset.images, detections, strict=True)
            ]
        else:
            texts = [format_yolo(image_detections, category_ids) for image_detections in detections]
            names = yaml.safe_dump({"names": categories}, allow_unicode=True)
            texts.append(f"# {GENERATOR_MARKER}\n{names}")
        outputs.check_replaceable(self.patterns)  # before anything is removed
        outputs.remove_files(*self._obsolete_names)
        files = {self.review_name: review_csv} | dict(zip(self._names, texts, strict=True))
        outputs.write_files(files, durable=False)

    def _reject_annotation_directory(self) -> None:
        """Per-image files would mix with the user's, or take precedence over them in a reader."""
        image = self.dataset.images[0]
        if (
            self.dataset.ground_truth
            and self.dataset.layout.lower() == self.format
            and image.url == f"{self.directory}/{image.name}"
        ):
            raise WsodError(
                f"{self.directory} has {self.dataset.layout} annotations that wsod did not write: "
                "choose another --out"
            )

    def _choose_label_names(self) -> list[str]:
        label_names, images_by_label = [], defaultdict(list)
        for image in self.dataset.images:
            name = image.name.removeprefix("JPEGImages/")
            if self.format == "voc":
                name = f"Annotations/{name}"
            else:
                name = get_label_path(name if "/images/" in f"/{name}" else f"images/{name}")
            name = derive_file_name(remove_suffix(name), FILE_SUFFIXES[self.format])
            label_names.append(name)
            images_by_label[name.lower()].append(image.name)
        raise_input_errors(
            [
                f"{format_names(image_names)} would share the file {name}: rename one"
                for name, image_names in images_by_label.items()
                if len(image_names) > 1
            ]
        )
        return label_names

    def _assign_category_ids(
        self, detections: Sequence[Detections]
    ) -> tuple[dict[Any, str], list[Any]]:
        """Return the category names by id, and the id of each model class.

        The data set's own ids are kept if the format allows them. A detected class that the data
        set lacks gets a new id; any other class that it lacks gets None, which is never written.
        """
        dataset, classes = self.dataset, detections[0].classes
        categories, first_id = dict(dataset.class_ids), int(self.format == "coco")
        if not categories or (self.format == "yolo" and dataset.layout != "YOLO"):
            categories = dict(enumerate(categories.values() or dataset.get_classes(), first_id))
        matches = match_class_names(categories.values(), classes, dataset.class_aliases)
        ids = {matches[name]: key for key, name in categories.items() if name in matches}
        for class_id in sorted({i for each in detections for i in each.class_ids} - ids.keys()):
            ids[class_id] = 1 + max((k for k in categories if isinstance(k, int)), default=-1)
            categories[ids[class_id]] = classes[class_id]
        return categories, list(map(ids.get, range(len(classes))))

    def _identify_coco_images(self) -> list[tuple[Any, str]]:
        """Return each image's id and file name: the user's own, if all have a distinct id."""
        images, listed = self.dataset.images, self.dataset.coco_images
        entries = [listed[image.name] for image in images if image.name in listed]
        if len(dict(entries)) == len(images):
            return entries
        return list(enumerate((image.name.removeprefix("JPEGImages/") for image in images), 1))
