"""The records of ``metrics.json``. Scores are in percent, and None where they are undefined."""

from dataclasses import asdict, dataclass
from typing import Any

PROTOCOL = "PASCAL VOC2007: 11-point AP at IoU above 0.5"


@dataclass(frozen=True)
class ClassMetrics:
    images: int
    tag_ap: float
    objects: int | None = None  # not counting difficult ones
    ap_50: float | None = None
    ap_50_voc12: float | None = None
    corloc: float | None = None


@dataclass(frozen=True, kw_only=True)
class SplitMetrics:
    split: str
    protocol: str = PROTOCOL
    images: int
    seen_images: int | None  # training images and their near-copies; None if not known
    map_50: float | None
    map_50_voc12: float | None
    corloc: float | None
    tag_map: float | None
    proposal_recall: float | None
    map_coco: float | None
    errors: dict[str, int] | None
    classes: dict[str, ClassMetrics]  # by the model's class name
    unknown_classes: list[str]  # in the data, but not in the model
    notes: list[str]  # caveats to show with the scores

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, rounded to two decimals."""
        return asdict(self, dict_factory=lambda items: {k: round_score(v) for k, v in items})


@dataclass(frozen=True)
class RunMetrics:
    train: SplitMetrics
    test: SplitMetrics | None

    @property
    def notes(self) -> list[str]:
        return self.train.notes + (self.test.notes if self.test else [])

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values: CorLoc is the training split's, and the rest the test split's."""
        train, test = self.train.to_dict(), self.test.to_dict() if self.test else {}
        keys = "map_50", "map_50_voc12", "map_coco", "tag_map", "proposal_recall", "seen_images"
        return {key: test.get(key) for key in keys} | {
            "corloc": train["corloc"],
            "protocol": PROTOCOL,
            "train_split": train["split"],
            "test_split": test.get("split"),
            "splits": {values["split"]: values for values in (test, train) if values},
        }


def round_score[Value](value: Value) -> Value | float:
    return round(value, 2) if isinstance(value, float) else value
