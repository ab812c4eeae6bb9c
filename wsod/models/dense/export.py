"""The dense detector as one ONNX graph: backbone, head and NMS."""

import json
import logging
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from wsod.backbones.grids import compute_grid_size
from wsod.errors import WsodError
from wsod.models.dense.predictor import DensePredictor, merge_boxes
from wsod.models.stored_model import StoredModel


class FixedSizeDetector(nn.Module):
    def __init__(self, model: StoredModel, shape: tuple[int, int]) -> None:
        super().__init__()
        self.predictor = DensePredictor(model, torch.device("cpu"))
        self.backbone, self.head = model.backbone.load_network(), self.predictor.head
        columns, rows = self.grid_size = compute_grid_size(shape, self.predictor.patch_count)
        self.input_size = columns * model.backbone.stride, rows * model.backbone.stride
        self.backbone.fix_input_size(*self.input_size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.backbone(image[None]).concatenated_tokens[..., : self.predictor.channels]
        [scores], [boxes] = self.head.predict_candidates(
            tokens, torch.tensor([self.grid_size]), max(self.grid_size)
        )
        return merge_boxes(scores, boxes, self.predictor.settings.predict.nms)


def export_onnx(model: StoredModel, shape: tuple[int, int]) -> tuple[bytes, tuple[int, int]]:
    if not find_spec("onnxscript"):
        raise WsodError("exporting needs two more packages: pip install onnx onnxscript")
    detector = FixedSizeDetector(model, shape).eval()
    width, height = detector.input_size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            detector,
            (torch.zeros(height, width, 3, dtype=torch.uint8),),
            input_names=["image"],
            output_names=["boxes", "scores", "class_ids"],
            verbose=False,
        )
    assert program
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    for node in program.model.graph:
        node.metadata_props.clear()  # they hold stack traces, with this machine's paths
    return program.model_proto.SerializeToString(), detector.input_size
