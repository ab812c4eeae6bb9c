import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.ndimage import label

import wsod
from wsod.config.settings import ProposalSettings
from wsod.data.scenes import draw_scene
from wsod.proposals.files import import_proposals
from wsod.proposals.segments import segment_graph, sort_edges
from wsod.structures.boxes import compute_pairwise_iou


def test_proposals_cover_the_objects_and_are_deterministic():
    for seed in range(5):
        scene, objects = draw_scene(np.random.default_rng(seed))
        boxes = wsod.propose(np.asarray(scene))
        ground_truth = torch.tensor([box for _, box in objects])
        assert compute_pairwise_iou(ground_truth, torch.from_numpy(boxes)).amax(1).min() > 0.7
        assert np.array_equal(boxes, wsod.propose(scene))


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 256), st.integers(1, 50))
def test_proposals_are_unique_and_inside_the_image(height, width, contrast, limit):
    image = np.random.default_rng(0).integers(0, contrast, (height, width, 3), np.uint8)
    boxes = wsod.propose(image, limit)
    assert boxes[0].tolist() == [0, 0, width, height]
    assert len(np.unique(boxes, axis=0)) == len(boxes) <= limit
    assert (boxes >= 0).all()
    assert (boxes[:, :2] < boxes[:, 2:]).all()
    assert (boxes[:, 2:] <= (width, height)).all()


@pytest.mark.parametrize("shape", [(1, 300_000), (300_000, 1), (2000, 3000)])
def test_blank_images_of_extreme_shape_give_one_proposal(shape):
    assert wsod.propose(np.zeros((*shape, 3), np.uint8)).tolist() == [[0, 0, *shape[::-1]]]


def test_segments_are_connected_components_of_one_color():
    pattern = np.kron(np.random.default_rng(0).integers(0, 2, (6, 7)), np.ones((4, 4)))
    image = np.dstack([200 * pattern] * 3).astype(np.float32)
    labels, segment_count = segment_graph(*sort_edges(image), 28, 10.0, 4)
    assert segment_count == label(pattern)[1] + label(1 - pattern)[1]
    assert all(np.ptp(pattern[labels == index]) == 0 for index in range(segment_count))


def import_as_lists(file, convention, names=("JPEGImages/000001.jpg",)):
    settings = ProposalSettings(files=[str(file)], convention=convention)
    return [boxes.tolist() for boxes in import_proposals(names, [(100, 50)] * len(names), settings)]


@pytest.mark.parametrize(
    ("convention", "box"),
    [
        ("xyxy", [10, 20, 100, 50]),
        ("xyxy0", [10, 20, 99, 49]),
        ("xyxy1", [11, 21, 100, 50]),
        ("yxyx1", [21, 11, 50, 100]),
        ("xywh", [10, 20, 90, 30]),
    ],
)
def test_box_conventions_convert_to_pixel_edges(tmp_path, convention, box):
    np.savez(tmp_path / "p.npz", **{"000001": np.array([box, box], np.uint16)})
    assert import_as_lists(tmp_path / "p.npz", convention) == [[[10, 20, 100, 50]]]


def test_matlab_cell_arrays_and_per_image_files_are_imported(tmp_path):
    cells, names = np.empty((1, 2), object), np.array([["000002"], ["000001"]], object)
    cells[0] = [np.array([[1, 1, 5, 5], [1, 1, 2, 9]]), np.array([[1, 1, 50, 100]])]
    savemat(tmp_path / "all.mat", {"boxes": cells, "images": names})
    proposals = import_as_lists(tmp_path / "all.mat", "yxyx1", ["000001.jpg", "000002.jpg"])
    assert proposals == [[[0, 0, 100, 50]], [[0, 0, 5, 5]]]
    (tmp_path / "per_image").mkdir()
    savemat(tmp_path / "per_image" / "000001.mat", {"boxes": cells[0, 1]})
    assert import_as_lists(tmp_path / "per_image", "yxyx1") == proposals[:1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"000001": [[21, 11, 50, 100]]}, "does not fit the 100x50 image.*proposals.convention"),
        ({"000001": [[0, 0, 9, 9]]}, "does not fit"),
        ({"000001": [[1, 1, np.nan, 9]]}, "does not fit"),
        ({"000001": [[1, 1, 9, 9, 0.5]]}, r"shape \[N,4\]"),
        ({"000009": [[1, 1, 9, 9]]}, "no boxes for JPEGImages/000001.jpg"),
        ({"000001": np.array([{}], object)}, "plain arrays"),
        ({"boxes": [[[1, 1, 9, 9]]]}, "no 'images'"),
    ],
)
def test_invalid_proposal_files_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "p.npz", **arrays)
    with pytest.raises(wsod.WsodError, match=message):
        import_as_lists(tmp_path / "p.npz", "xyxy1")
