"""The loader module of logged MLflow models, which refer to it by name."""

from typing import Any

import pandas as pd

import wsod


class PyfuncDetector:
    def __init__(self, path: str) -> None:
        self.detector = wsod.load(path)

    def predict(self, images: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return one row per box, for paths, arrays, or a table whose first column has paths."""
        if isinstance(images, pd.DataFrame):
            images = images.iloc[:, 0]
        tables = (detections.to_pandas() for detections in self.detector.stream(images))
        table = pd.concat(dict(enumerate(tables)), names=["image"])
        return table.reset_index(0).reset_index(drop=True)


_load_pyfunc = PyfuncDetector  # the entry point that mlflow.pyfunc.load_model calls
