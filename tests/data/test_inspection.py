from dataclasses import replace

from scoring_helpers import create_dataset, create_ground_truth, save_textures

from wsod.data.inspection import describe_dataset


def test_notes_name_the_classes_that_tags_cannot_teach(tmp_path):
    tags = [("all", "rail", "train")] * 8 + [("all", "rare")] + [("all",)] * 13 + [("late",)]
    dataset = create_dataset(save_textures(tmp_path, tags), train=range(22), test=[22])
    expected = [
        "every training image is tagged 'all', so",
        "'rail' and 'train' are always",
        "tagged rare: add",
        "tagged late: move",
        "no image of split 'test' is tagged all, rail, rare, train",
    ]
    for text, note in zip(expected, describe_dataset(dataset)["notes"], strict=True):
        assert text in note


def test_notes_name_copies_across_splits_and_rescaled_boxes(tmp_path):
    images = save_textures(tmp_path, "ab" * 6)
    (tmp_path / "011.jpg").write_bytes((tmp_path / "001.jpg").read_bytes())
    truth = create_ground_truth(([0, 0, 320, 240], "a"), size=(320, 240))
    dataset = create_dataset(images, trainval=range(10), val=range(5), test=[10, 11])
    summary = describe_dataset(replace(dataset, ground_truth={"000.jpg": truth}))
    assert summary["notes"] == [
        "1 images were resized, so their boxes are rescaled to fit: "
        "000.jpg (160x120) annotated as 320x240",
        "1 images of split 'test' have a copy or near-copy in 'trainval': 011.jpg",
    ]
    assert summary["tags_by_split"]["val"] == {"a": 3, "b": 2}


def test_a_truncated_image_is_a_problem(tmp_path):
    images = save_textures(tmp_path, "ab" * 5)
    (tmp_path / "003.jpg").write_bytes((tmp_path / "003.jpg").read_bytes()[:-500])
    [problem] = describe_dataset(create_dataset(images, train=range(10)))["problems"]
    assert "003.jpg is corrupt" in problem
