"""The prediction path that all architectures share, and the ``Detector`` that wraps it."""

import subprocess
import sys
from copy import replace
from itertools import count, islice

import numpy as np
import pytest
import torch
from architecture_helpers import list_image_paths, plan_job, train_model
from conftest import DENSE_SETTINGS, ROOT, WSTDN_SETTINGS

import wsod
from wsod.errors import WsodError
from wsod.models.stage import DetectObjects

SETTINGS = {"dense": DENSE_SETTINGS | {"retrain.rounds": 1}, "wstdn": WSTDN_SETTINGS}


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    """A context and a model for each architecture."""
    results = {}
    for name, settings in SETTINGS.items():
        context, job = plan_job(scenes, tmp_path_factory.mktemp(name), settings)
        results[name] = context, train_model(context, job)
    return results


@pytest.mark.parametrize("architecture", SETTINGS)
def test_pixels_cached_tokens_and_a_mix_give_the_same_boxes(trained, scenes, architecture):
    context, model = trained[architecture]
    stage, indices = DetectObjects.from_context(context, model), range(11)

    def detect(cached_indices):
        inputs = [
            replace(item, decode_image=lambda: pytest.fail("decoded an image that has tokens"))
            if index in cached_indices
            else replace(item, read_cached_tokens=None)
            for index, item in enumerate(stage.create_inputs(indices))
        ]
        scored = stage.predictor.score_images(inputs)
        return [stage.predictor.select_detections(candidates) for _, candidates in scored]

    expected = detect(indices)
    assert len({table.scores[0] for table in expected}) == len(indices)
    from_files = wsod.load(model.directory).predict(list_image_paths(scenes)[: len(indices)], 0)
    for actual in detect([]), detect(indices[::3]):
        for table, expected_table in zip(actual, expected, strict=True):
            assert table.scores[:5] == pytest.approx(expected_table.scores[:5], abs=1e-4)
            assert table.boxes[:5] == pytest.approx(expected_table.boxes[:5], abs=1e-3)
            assert np.array_equal(table.class_ids[:5], expected_table.class_ids[:5])
    for detections, table in zip(from_files, expected, strict=True):
        assert detections.boxes[:5] == pytest.approx(table.boxes[:5] * (detections.size * 2), abs=1)


@pytest.mark.parametrize("architecture", SETTINGS)
def test_stream_is_lazy_and_keeps_inference_mode_from_the_caller(trained, scenes, architecture):
    detector, path = wsod.load(trained[architecture][1].directory), list_image_paths(scenes)[0]
    source_modes = []

    def generate_paths():
        for index in count():
            assert index < 200, "stream read far ahead of its consumer"
            source_modes.append(torch.is_inference_mode_enabled())
            yield path

    stream = detector.stream(generate_paths())
    assert not source_modes
    for detections in islice(stream, 9):
        assert detections.size == (320, 240)
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()
    assert not any(source_modes)


def test_min_score_keeps_the_boxes_that_reach_it(trained, scenes):
    detector, path = wsod.load(trained["dense"][1].directory), list_image_paths(scenes)[0]
    scores = detector.predict(path, 0).scores
    assert np.array_equal(detector.predict(path, scores[2]).scores, scores[:3])
    assert np.array_equal(detector.predict(path).scores, scores[scores >= detector.min_score])
    assert detector.predict([]) == []


def test_wstdn_model_refuses_onnx_export(trained, tmp_path):
    with pytest.raises(WsodError, match="architecture=dense"):
        wsod.export(trained["wstdn"][1].directory, tmp_path / "model.onnx")


def test_loading_and_predicting_import_neither_ray_nor_mlflow_nor_zarr(trained, scenes):
    script = """
import sys, wsod
image, *directories = sys.argv[1:]
print([len(wsod.load(directory).predict(image, 0)) > 0 for directory in directories])
print(sorted({"ray", "mlflow", "zarr"} & sys.modules.keys()))
"""
    directories = [str(model.directory) for _, model in trained.values()]
    command = [sys.executable, "-c", script, list_image_paths(scenes)[0], *directories]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert output.splitlines() == ["[True, True]", "[]"]
