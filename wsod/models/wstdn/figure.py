"""What Bounding Box Mining does to a trained head's top proposals."""

from collections.abc import Iterator

import torch

from wsod.models.stage import DetectObjects
from wsod.models.stored_model import StoredModel
from wsod.models.wstdn.bbm import mine_boxes
from wsod.stages.context import StageContext
from wsod.structures.drawing import StyledBox

CAPTION = (
    "Bounding Box Mining, for each tag of some training images: the top proposal in red, and the "
    "box that is mined from it in yellow."
)


def compute_bbm_boxes(
    model: StoredModel, context: StageContext, indices: list[int]
) -> Iterator[list[StyledBox]]:
    stage, refine = DetectObjects.from_context(context, model), model.settings.refine
    scored = stage.predictor.score_images(stage.create_inputs(indices))
    for index, (item, candidates) in zip(indices, scored, strict=True):
        class_ids = context.images.get_class_ids(index)
        scores = candidates.scores.T[class_ids]
        proposals = torch.as_tensor(item.proposals)[: scores.shape[1]]
        [mined] = mine_boxes(
            scores[None], proposals[None], refine.clusters, refine.gamma1, refine.floor
        )
        top = zip(proposals[scores.argmax(1)].numpy(), class_ids, strict=True)
        boxes = [StyledBox(box, "#ff5555", model.classes[class_id]) for box, class_id in top]
        yield boxes + [StyledBox(box, "yellow") for box in mined.numpy()]
