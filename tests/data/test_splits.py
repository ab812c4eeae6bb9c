from dataclasses import replace

import pytest
from scoring_helpers import create_dataset, save_textures

from wsod.data.image_files import scan_image_files
from wsod.data.provenance import TrainingProvenance
from wsod.data.splits import choose_evaluation_split, choose_run_splits, choose_sweep_splits
from wsod.errors import WsodError

FIRST, SECOND, THIRD, UNTAGGED = range(10), range(10, 20), range(20, 30), range(30, 34)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return save_textures(tmp_path_factory.mktemp("textures"), [*"ab" * 15, *[""] * 4])


def choose_split(dataset, train_split, test_split=None, *, requested=None, has_fingerprints=True):
    """Return the split that evaluation chooses for a model trained with these settings."""
    files = scan_image_files(dataset.images)
    provenance = TrainingProvenance(train_split=train_split, test_split=test_split)
    if has_fingerprints:
        trained_on, train_split, _ = choose_run_splits(dataset, train_split)
        provenance = TrainingProvenance.from_dataset(trained_on, files, train_split, test_split)
    dataset, split = choose_evaluation_split(dataset, files, provenance, requested)
    assert dataset.get_split_indices(split)
    return split


def test_a_run_skips_test_splits_that_overlap_training_or_have_no_tags(images):
    dataset = create_dataset(images, trainval=range(20), val=SECOND, valid=THIRD, test=UNTAGGED)
    selection = choose_run_splits(dataset)
    assert (selection.train_split, selection.test_split) == ("trainval", "valid")
    assert selection.dataset.notes == ["4 images of split 'test' are not trained on or scored"]
    assert choose_run_splits(dataset, test_split="val").test_split == "val"
    assert choose_run_splits(create_dataset(images, train=FIRST, test=UNTAGGED)).test_split is None


def test_a_run_notes_a_class_that_the_test_split_lacks(images):
    [note] = choose_run_splits(create_dataset(images, train=FIRST, test=[10])).dataset.notes
    assert "no image of split 'test' is tagged b" in note


@pytest.mark.parametrize(
    ("splits", "requested", "message"),
    [
        ({"a": FIRST, "b": SECOND}, (), "set data.train_split to one of: a, b"),
        ({"train": FIRST}, ("other",), "has no split 'other', only train"),
        ({"train": FIRST}, (None, "other-held"), "has no split 'other-held'"),
        ({"train": range(4)}, ("train-fit",), "too few distinct images"),
        ({"train": UNTAGGED}, (), "no image in split 'train' of data has a tag"),
    ],
)
def test_an_unusable_choice_is_refused(images, splits, requested, message):
    with pytest.raises(WsodError, match=message):
        choose_run_splits(create_dataset(images, **splits), *requested)


def test_a_sweep_holds_out_part_of_training_and_never_uses_test(images):
    dataset = create_dataset(images, trainval=range(20), test=THIRD)
    derived, train_split, validation_split = choose_sweep_splits(dataset)
    assert (train_split, validation_split) == ("trainval-fit", "trainval-held")
    assert sorted(derived.splits[train_split] + derived.splits[validation_split]) == [*range(20)]
    assert choose_sweep_splits(dataset, train_split, validation_split).dataset == derived
    for name in ("test", "test-held"):
        with pytest.raises(WsodError, match="never uses the test split"):
            choose_sweep_splits(dataset, None, name)


def test_a_sweep_prefers_train_and_val_to_trainval(images):
    dataset = create_dataset(images, trainval=range(20), train=FIRST, val=SECOND, test=THIRD)
    assert choose_sweep_splits(dataset)[1:] == ("train", "val")


@pytest.mark.parametrize("has_fingerprints", [True, False])
@pytest.mark.parametrize(
    ("splits", "train_split", "test_split", "expected"),
    [
        ({"train": FIRST, "test": SECOND, "night": THIRD}, None, "night", "night"),
        ({"train": FIRST, "test": SECOND}, None, "night", "test"),
        ({"trainval": range(20), "val": SECOND, "night": THIRD}, None, None, "night"),
        ({"trainval": range(20), "val": SECOND, "test": THIRD}, None, "val", "test"),
        ({"train": FIRST, "val": SECOND, "test": THIRD}, "test", None, "val"),
        ({"train": FIRST, "val": SECOND, "test": UNTAGGED}, None, None, "val"),
        ({"train": range(20), "test": THIRD}, "train-fit", "train-held", "train-held"),
        ({"trainval": range(20), "val": SECOND}, None, None, "val"),
    ],
)
def test_evaluation_chooses_an_unseen_split_with_tags(
    images, splits, train_split, test_split, expected, has_fingerprints
):
    dataset = create_dataset(images, **splits)
    split = choose_split(dataset, train_split, test_split, has_fingerprints=has_fingerprints)
    assert split == expected


def test_evaluation_accepts_a_derived_split(images):
    dataset = create_dataset(images, train=range(20))
    assert choose_split(dataset, None, requested="train-held") == "train-held"


def test_evaluation_refuses_data_without_tags(images):
    with pytest.raises(WsodError, match="has a tag or a box"):
        choose_split(create_dataset(images, test=UNTAGGED), None, has_fingerprints=False)


def test_provenance_round_trips_and_recognizes_renamed_images(images):
    dataset = replace(create_dataset(images, train=FIRST), class_aliases={"猫": "a"})
    provenance = TrainingProvenance.from_dataset(dataset, scan_image_files(images), "train", None)
    restored = TrainingProvenance.from_bytes(provenance.to_bytes())
    assert restored == provenance

    other = create_dataset([images[3]._replace(name="renamed.jpg"), images[15]], test=[0, 1])
    seen = restored.find_seen_images(other, scan_image_files(other.images), "test")
    assert seen == {"renamed.jpg"}


@pytest.mark.parametrize("content", [b"", b'{"format": 2}', b'{"fingerprints": ["AAAA"]}'])
def test_invalid_provenance_is_an_input_error(content):
    with pytest.raises(WsodError, match="training provenance is invalid"):
        TrainingProvenance.from_bytes(content)
