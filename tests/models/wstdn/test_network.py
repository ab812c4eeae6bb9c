"""The WSTDN network: training steps and inference on synthetic batches."""

import copy

import pytest
import torch
from box_helpers import create_random_boxes
from torch._subclasses import FakeTensor, FakeTensorMode
from torchvision.ops import batched_nms

from wsod.backbones.backbone import Backbone, create_network, extract_fc_weights
from wsod.config.recipes import resolve_settings
from wsod.models.wstdn.cell_kernel import CellSums
from wsod.models.wstdn.head import WstdnHead
from wsod.models.wstdn.network import WstdnNetwork
from wsod.models.wstdn.nms import apply_nms
from wsod.models.wstdn.pooling import sample_cell_sums
from wsod.models.wstdn.seeds import Seeds, Targets
from wsod.models.wstdn.views import View, build_token_view
from wsod.structures.tensors import map_tensors

SMALL_HEAD = {
    "head.width": 32,
    "head.encoder_width": 16,
    "head.attention_heads": 2,
    "precision": "fp32",
}
OIR = {"refine.mtr": False, "refine.bbm": False, "refine.ignore": 0, "refine.regression": "none"}
OIR_IGNORE = OIR | {"refine.ignore": 0.1}
OIR_REGRESSION = OIR_IGNORE | {"refine.regression": "smooth_l1"}
ABLATIONS = {
    **{
        f"4: {context} {name}": {"head.context": context} | row
        for context in ("wsddn", "wstdn")
        for name, row in {"OIR": OIR, "ignore": OIR_IGNORE, "regression": OIR_REGRESSION}.items()
    },
    "5: single-head": OIR | {"head.context": "single_head"},
    "5: multi-head": OIR | {"head.context": "multi_head"},
    "6: BBM": OIR_REGRESSION | {"refine.bbm": True},
    "6: BBM and MTR": OIR_REGRESSION | {"refine.bbm": True, "refine.mtr": True},
    "MIL alone": OIR | {"refine.stages": 0},
}


@pytest.fixture(scope="module")
def vgg():
    return create_network("vgg11")


def build_case(recipe, overrides=(), class_count=3, proposal_count=12, tag_count=2, backbone=None):
    torch.manual_seed(0)
    settings = resolve_settings(recipe, SMALL_HEAD | dict(overrides))
    if backbone:
        backbone.unfreeze_layers()
        pixels = torch.randint(256, (2, 32, 64, 3), dtype=torch.uint8)
        view = View(pixels, None, torch.tensor([[64.0, 32], [40, 32]]) / backbone.stride)
    else:
        tokens = torch.randn(2, 48, 8).half().numpy()
        view = build_token_view(tokens, [(40, 30), (30, 50)], [False, True])
    tags = (torch.arange(class_count) < tag_count).float().repeat(2, 1)
    targets = Targets(
        proposals=create_random_boxes(2, proposal_count),
        proposal_mask=torch.ones(2, proposal_count, dtype=torch.bool),
        tags=tags,
        tag_ids=torch.arange(min(class_count, 3)).repeat(2, 1),
        cam_seeds=Seeds(
            create_random_boxes(2, 1), torch.zeros(2, 1, dtype=torch.long), tags[:, :1]
        ),
        loss_weights=torch.full([2], 0.5),
        proposal_priors=torch.ones(2, proposal_count),
    )
    head = WstdnHead(backbone.width if backbone else 8, class_count, settings)
    return WstdnNetwork(backbone, head, settings), view, targets


def assert_step_updates_weights(network, *batch):
    """Assert finite losses, and a gradient for every trainable parameter, as DDP requires."""
    initial_weight = network.head.output.weight.detach().clone()
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    losses = network(*batch)
    sum(losses.values()).backward()
    torch.optim.AdamW(parameters).step()
    assert all(loss.isfinite() for loss in losses.values())
    assert all(p.grad.isfinite().all() and p.isfinite().all() for p in parameters)
    assert not torch.equal(initial_weight, network.head.output.weight)
    return list(losses)


@pytest.mark.parametrize("recipe", ["paper", "wstdn"])
@pytest.mark.parametrize("row", ABLATIONS)
def test_every_ablation_in_the_paper_takes_a_step(vgg, recipe, row):
    backbone = Backbone(vgg) if recipe == "paper" else None
    network, *batch = build_case(recipe, ABLATIONS[row], backbone=backbone)
    terms, refine = assert_step_updates_weights(network, *batch), network.settings.refine
    assert ("bbm_1" in terms, "mtr_1" in terms) == (refine.bbm, refine.mtr)
    assert len(terms) == 1 + refine.stage_count + (refine.regression != "none")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("recipe", ["paper", "wstdn"])
@pytest.mark.parametrize(
    "case",
    [
        {"proposal_count": 1},
        {"tag_count": 0},
        {"class_count": 1},
        {"class_count": 80},
        {"weight_scale": 1e6},
    ],
    ids=str,
)
def test_extreme_batches_give_finite_losses(recipe, precision, case):
    shape = {key: value for key, value in case.items() if key != "weight_scale"}
    network, *batch = build_case(recipe, {"precision": precision}, **shape)
    network.head.output.weight.data *= case.get("weight_scale", 1)
    assert_step_updates_weights(network, *batch)


@pytest.mark.parametrize("recipe", ["paper", "wstdn"])
def test_losses_are_invariant_to_proposal_padding_and_order(recipe):
    network, view, targets = build_case(recipe)
    torch.nn.init.normal_(network.head.context.widen.weight)
    order = torch.randperm(17)
    boxes = torch.cat([targets.proposals, create_random_boxes(2, 5, seed=1)], 1)[:, order]
    padded = targets._replace(
        proposals=boxes, proposal_mask=(order < 12).repeat(2, 1), proposal_priors=torch.ones(2, 17)
    )
    torch.testing.assert_close(network(view, padded), network(view, targets))


@pytest.mark.parametrize("recipe", ["paper", "wstdn"])
def test_forward_pass_never_synchronizes_with_the_device(recipe, monkeypatch):
    """Fake tensors have no values, so any operation that reads one on the host raises."""
    monkeypatch.setattr(CellSums, "apply", sample_cell_sums)  # as on a GPU
    network, *batch = build_case(recipe, backbone=Backbone(create_network("test_resnet")))
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        losses = network(*map_tensors(fake.from_tensor, batch))
    assert all(isinstance(loss, FakeTensor) for loss in losses.values())


def test_losses_compile_as_one_graph():
    network, view, targets = build_case("paper", {"precision": "bf16"})
    expected = network(view, targets)
    network.compile_losses(backend="aot_eager")
    torch.testing.assert_close(network(view, targets), expected, atol=1e-3, rtol=1e-2)
    assert_step_updates_weights(network, view, targets)


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_resnet", "resnet18"])
@pytest.mark.parametrize("recipe", ["paper", "wstdn"])
def test_vits_and_resnets_can_be_fine_tuned(name, recipe):
    backbone = Backbone(create_network(name))
    before = copy.deepcopy(backbone.state_dict())
    network, *batch = build_case(recipe, backbone=backbone)
    assert_step_updates_weights(network.train(), *batch)
    changed = [key for key, value in backbone.state_dict().items() if not value.equal(before[key])]
    assert changed
    assert not any(key.startswith(("body.conv1", "body.patch_embed")) for key in changed)
    assert not any("running" in key for key in changed)


def test_roi_head_reproduces_the_fully_connected_layers_of_vgg(vgg):
    head = WstdnHead(512, 20, resolve_settings("paper"))
    head.load_matching_weights(extract_fc_weights(vgg))
    maps = torch.randn(1, 7, 7, 512)
    view = View(maps, None, torch.tensor([[7.0, 7]]))
    actual = head.embed(head.pool_proposals(maps, view, torch.tensor([[[0.0, 0, 1, 1]]])))
    expected = vgg.pre_logits(maps.permute(0, 3, 1, 2))
    torch.testing.assert_close(actual.flatten(), expected.flatten(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("iou_threshold", [0.05, 0.45])
def test_nms_on_top_candidates_equals_nms_on_all(iou_threshold):
    proposals = create_random_boxes(900, 1)
    scores = torch.rand(900, 12, generator=torch.manual_seed(0))
    boxes = proposals.expand(-1, 12, -1).flatten(0, 1)
    class_ids = torch.arange(12).repeat(900)
    keep = batched_nms(boxes, scores.flatten(), class_ids, iou_threshold)[:100]
    expected = boxes[keep], scores.flatten()[keep], class_ids[keep]
    torch.testing.assert_close(apply_nms(scores, proposals, iou_threshold), expected)


def test_nms_drops_empty_boxes_and_zero_scores():
    boxes = torch.tensor([[[0.0, 0, 0.5, 0.5]], [[0.6, 0.6, 0.6, 1]]])
    _, scores, class_ids = apply_nms(torch.tensor([[0, 0.25], [1, 1]]), boxes, 0.5)
    assert (scores.tolist(), class_ids.tolist()) == ([0.25], [1])
