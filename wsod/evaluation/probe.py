"""A linear probe: the classification accuracy of frozen features on each split."""

from typing import TypedDict

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.preprocessing import StandardScaler

from wsod.data.dataset import Dataset, format_names
from wsod.errors import WsodError


class ProbeMetrics(TypedDict):
    train_split: str
    accuracy: dict[str, float]  # by split, in percent
    background_gap: float | None  # the Backgrounds Challenge's mixed_same minus its mixed_rand


def get_image_labels(dataset: Dataset) -> np.ndarray:
    """Return each image's only tag, or raise if an image has none or several."""
    if invalid := [image.name for image in dataset.images if len(image.tags) != 1]:
        raise WsodError(f"a probe needs exactly one tag an image, unlike {format_names(invalid)}")
    return np.array([image.tags[0] for image in dataset.images])


def fit_linear_probe(features: np.ndarray, dataset: Dataset, train_split: str) -> ProbeMetrics:
    """Fit a logistic regression, whose L2 strength is selected on a fifth of ``train_split``."""
    labels, train_indices = get_image_labels(dataset), dataset.get_split_indices(train_split)
    features = StandardScaler().fit(features[train_indices]).transform(features)
    search = GridSearchCV(
        LogisticRegression(max_iter=1000),
        {"alpha": [1000, 100, 10, 1, 0.1]},
        cv=ShuffleSplit(1, test_size=0.2, random_state=0),
    )
    try:
        search.fit(features[train_indices], labels[train_indices])
    except ValueError as error:
        message = f"split '{train_split}' has too few images or classes for a probe"
        raise WsodError(message) from error
    accuracy = {
        split: round(100 * search.score(features[indices], labels[indices]), 2)
        for split, indices in dataset.splits.items()
    }
    gap = None
    if {"mixed_same", "mixed_rand"} <= accuracy.keys():
        gap = round(accuracy["mixed_same"] - accuracy["mixed_rand"], 2)
    return ProbeMetrics(train_split=train_split, accuracy=accuracy, background_gap=gap)
