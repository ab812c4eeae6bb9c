"""The WSTDN head's training job and its batches, in this process."""

import pytest
import torch
from architecture_helpers import list_image_paths, plan_job, train_model
from conftest import CONTRACAM_SETTINGS, WSTDN_SETTINGS

import wsod
from wsod.models.architecture import load_architecture

PIXEL_SETTINGS = {"trunk.scales": [64, 96], "trunk.frozen": False}


@pytest.mark.parametrize("overrides", [{}, PIXEL_SETTINGS], ids=["tokens", "pixels"])
def test_ranks_split_a_batch(scenes, tmp_path, overrides):
    _, job = plan_job(scenes, tmp_path, WSTDN_SETTINGS | overrides | {"train.batch": 4})
    view, targets = job.load_batch(3)
    for rank in range(2):
        rank_view, rank_targets = job.load_batch(3, rank, 2)
        assert torch.equal(rank_view.inputs, view.inputs[rank::2])
        assert torch.equal(rank_targets.proposals, targets.proposals[rank::2])
        assert torch.equal(rank_targets.cam_seeds.boxes, targets.cam_seeds.boxes[rank::2])


@pytest.mark.parametrize("flip", [True, False])
def test_images_and_proposals_are_flipped_together_and_only_with_train_flip(scenes, tmp_path, flip):
    overrides = {"train.flip": flip, "train.batch": 17, "train.proposals": 150}
    _, job = plan_job(scenes, tmp_path, WSTDN_SETTINGS | overrides)
    view, targets = job.load_batch(0)
    is_flipped = view.token_indices[:, 0, 0] > 0
    assert set(is_flipped.tolist()) == {False, flip}
    for slot, index in enumerate(job.batches.sampler.get_indices(0)):
        x1, _, x2, _ = job.images.read_proposals(index).T
        actual = targets.proposals[slot, targets.proposal_mask[slot], 0].numpy()
        assert actual == pytest.approx(1 - x2 if is_flipped[slot] else x1)


@pytest.mark.parametrize(
    ("overrides", "changed_field"),
    [
        ({"objects.proposals": True}, "proposals"),
        ({"objects.prior": 0.5}, "proposal_priors"),
        ({"objects.mixup": 1}, "inputs"),
        ({"objects.mixup": 1, "trunk.scales": [64]}, "inputs"),
    ],
)
def test_each_use_of_objects_changes_only_its_field(scenes, tmp_path, overrides, changed_field):
    def load_fields(settings):
        view, targets = plan_job(scenes, tmp_path, settings)[1].load_batch(0)
        names = "proposals", "proposal_priors", "tags"
        return {"inputs": view.inputs} | {name: getattr(targets, name) for name in names}

    settings = WSTDN_SETTINGS | {"refine.teacher": "mil"}
    settings["trunk.scales"] = overrides.get("trunk.scales", [])
    plain = load_fields(settings)
    changed = load_fields(settings | CONTRACAM_SETTINGS | overrides)
    differing = [name for name in plain if not torch.equal(plain[name], changed[name])]
    assert differing == [changed_field]


def test_fine_tuned_model_stores_its_backbone_and_draws_its_figure(scenes, tmp_path):
    context, job = plan_job(scenes, tmp_path, WSTDN_SETTINGS | PIXEL_SETTINGS | {"train.steps": 3})
    model = train_model(context, job)
    assert model.backbone.digest != job.backbone.digest
    assert wsod.load(model.directory).predict(list_image_paths(scenes)[0], 0).scores[0] > 0
    _, figures = load_architecture(model.settings).create_figure(model, context, [0, 1])
    assert list(map(len, figures)) == (2 * context.images.tags[:2].sum(1)).tolist()
