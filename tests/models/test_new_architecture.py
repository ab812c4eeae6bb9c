"""An architecture is one package in ``wsod/models/``, and no other file names it."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import BACKBONE_SETTINGS, ROOT

ARCHITECTURE_SOURCE = '''
"""Predicts the mean of the label boxes in every image."""

from dataclasses import dataclass

import torch
from torch import nn

from wsod.models.architecture import Architecture
from wsod.models.job import DetectorJob
from wsod.models.predictor import Candidates, Predictor
from wsod.structures.labels import BoxLabels


class MeanBoxNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Embedding(1, 4, _weight=torch.zeros(1, 4))

    def forward(self, boxes):
        return {"boxes": (self.head.weight - boxes).square().mean()}


@dataclass(frozen=True)
class MeanBoxJob(DetectorJob):
    name = "mean_box"
    relative_cost = 1
    labels: BoxLabels

    def build_network(self, device):
        return MeanBoxNetwork().to(device)

    def load_batch(self, step, rank=0, world_size=1):
        return (torch.from_numpy(self.labels.boxes),)


class MeanBoxPredictor(Predictor):
    token_arrays = ()

    def score_batch(self, inputs):
        box = self.model.load_head(MeanBoxNetwork().head).weight.detach()
        return [Candidates(torch.ones(1, len(self.model.classes)), box[None]) for _ in inputs]

    def suppress_duplicates(self, scores, boxes, iou_threshold):
        return boxes[0].expand(scores.shape[1], 4), scores[0], torch.arange(scores.shape[1])


class MeanBoxArchitecture(Architecture):
    load_predictor = MeanBoxPredictor

    def create_job(self, context, label_history):
        backbone, train = context.fetch_backbone(), context.settings.train
        return MeanBoxJob(context.images, backbone, train, label_history[-1])

    def get_min_score(self, settings):
        return 0.5

    def predicts_from_cached_tokens(self, settings):
        return False


ARCHITECTURE = MeanBoxArchitecture()
'''
TRAINING_SCRIPT = """
import json, sys
import wsod
from architecture_helpers import create_context, train_model
from wsod.labeling.cams import create_labels
from wsod.workflows.training import plan_training

data, settings = sys.argv[1], json.loads(sys.argv[2])
context, job = plan_training(create_context(data, "run", settings))
train_model(context, job)
detections = wsod.load("run").predict(context.images.load_image(0).rgb)
predicted = detections.boxes[0] / (detections.size * 2)
expected = create_labels(context, []).boxes.mean(0)
print(json.dumps([job.labels.sources[0], predicted.tolist(), expected.tolist()]))
"""


def test_new_package_is_self_trained_stored_and_loaded(scenes, tmp_path):
    shutil.copytree(ROOT / "wsod", tmp_path / "wsod")
    for name in "architecture_helpers.py", "conftest.py":
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (package := tmp_path / "wsod" / "models" / "mean_box").mkdir()
    (package / "__init__.py").touch()
    (package / "architecture.py").write_text(ARCHITECTURE_SOURCE)

    settings = BACKBONE_SETTINGS | {
        "architecture": "mean_box",
        "train.steps": 150,
        "train.lr": 0.05,
        "train.weight_decay": 0,
    }
    command = [sys.executable, "-c", TRAINING_SCRIPT, scenes, json.dumps(settings)]
    source, predicted, expected = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert source == "self_training"
    assert predicted == pytest.approx(expected, abs=0.02)
