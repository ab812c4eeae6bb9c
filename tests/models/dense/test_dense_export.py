"""The ONNX export, against onnxruntime."""

import json

import numpy as np
import onnxruntime
import pytest
from architecture_helpers import list_image_paths, plan_job, train_model
from conftest import DENSE_SETTINGS

import wsod
from wsod.backbones.grids import resize_image
from wsod.data.images import load_image


def test_onnxruntime_gives_the_same_boxes(scenes, tmp_path):
    settings = DENSE_SETTINGS | {"retrain.rounds": 1, "predict.zoom": 1.35}
    model = train_model(*plan_job(scenes, tmp_path, settings))
    onnx_path = tmp_path / "model.onnx"
    input_size = wsod.export(model.directory, onnx_path, (320, 240))
    session = onnxruntime.InferenceSession(onnx_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert b"site-packages" not in onnx_path.read_bytes()
    detector = wsod.load(model.directory)
    for path in list_image_paths(scenes)[:3]:
        expected = detector.predict(path, 0)
        pixels = resize_image(load_image(path).rgb, input_size)
        boxes, scores, class_ids = session.run(None, {"image": pixels})
        assert scores[:10] == pytest.approx(expected.scores[:10], abs=1e-3)
        # Boxes of nearly equal score may swap, so each is matched with the nearest of its class.
        errors = np.abs(boxes * (320, 240, 320, 240) - expected.boxes[:10, None]).max(-1)
        errors[class_ids != expected.class_ids[:10, None]] = np.inf
        assert errors.min(1).max() < 1
