import hashlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scoring_helpers import create_texture, save_image, save_textures

from wsod.data.duplicates import (
    FINGERPRINT_LENGTH,
    compute_fingerprint,
    find_similar_pairs,
    label_duplicate_groups,
)
from wsod.data.holdout import GROUP_SIMILARITIES, create_holdout_split
from wsod.data.scenes import draw_scene


@pytest.fixture(scope="module")
def distinct_images(tmp_path_factory):
    return save_textures(tmp_path_factory.mktemp("textures"), "a" * 40)


def get_test_counts(images, get_key):
    return Counter(get_key(images[index]) for index in create_holdout_split(images)["test"])


def test_distinct_images_are_held_out_by_the_hash_of_their_stem(distinct_images):
    order = sorted(range(40), key=lambda index: hashlib.sha256(b"%03d" % index).digest())
    assert create_holdout_split(distinct_images)["test"] == sorted(order[:8])
    assert create_holdout_split(distinct_images[:4]) == {"train": [0, 1, 2, 3]}


@given(st.lists(st.sets(st.sampled_from("abcde")), min_size=1, max_size=40))
def test_the_split_is_a_partition_that_keeps_every_class_in_training(distinct_images, tags):
    images = [distinct_images[i]._replace(tags=tuple(row)) for i, row in enumerate(tags)]
    splits = create_holdout_split(images)
    assert sorted(splits["train"] + splits.get("test", [])) == list(range(len(tags)))
    assert set().union(*(tags[index] for index in splits["train"])) == set().union(*tags)


@given(st.lists(st.sampled_from("abcdefgh"), min_size=5, max_size=40))
def test_every_class_with_two_images_gets_a_test_image(distinct_images, tags):
    images = [distinct_images[i]._replace(tags=(tag,)) for i, tag in enumerate(tags)]
    test_tags = {tags[index] for index in create_holdout_split(images).get("test", [])}
    assert test_tags == {tag for tag, count in Counter(tags).items() if count > 1}


def test_copies_and_near_copies_stay_on_one_side(tmp_path):
    images = []
    for seed in range(20):
        image = create_texture(seed)
        images += [
            save_image(tmp_path, f"{seed} original.jpg", image, "a"),
            save_image(tmp_path, f"{seed} copy.jpg", image, "a"),
            save_image(tmp_path, f"{seed} compressed.jpg", image, "a", quality=20),
            save_image(tmp_path, f"{seed} small.png", image.reduce(3), "a"),
            save_image(tmp_path, f"{seed} burst.jpg", image.crop((4, 2, 160, 120)), "a"),
        ]
    assert list(get_test_counts(images, lambda image: image.name.split()[0]).values()) == [5] * 4


def test_a_panning_video_stays_on_one_side_although_it_exceeds_a_fifth(tmp_path):
    images = [
        save_image(
            tmp_path, f"{video}-{x}.jpg", create_texture(video).crop((x, 0, x + 100, 120)), "a"
        )
        for video in range(3)
        for x in range(0, 60, 2)
    ]
    assert list(get_test_counts(images, lambda image: image.name[0]).values()) == [30]


def test_images_with_a_shared_background_still_get_a_holdout(tmp_path):
    images = []
    for seed in range(30):
        image = Image.blend(create_texture(100), create_texture(seed), 0.25)
        images += [save_image(tmp_path, f"{seed} {copy}.jpg", image, "a") for copy in "ab"]
    assert list(get_test_counts(images, lambda image: image.name.split()[0]).values()) == [2] * 6


def test_generated_scenes_and_uniform_images_are_not_grouped():
    images = [draw_scene(np.random.default_rng(seed))[0] for seed in range(100)]
    images += [Image.new("RGB", (32, 32), color) for color in ("red", "blue", "black", "black")]
    fingerprints = [compute_fingerprint(np.asarray(image)) for image in images]
    labels = label_duplicate_groups(fingerprints, GROUP_SIMILARITIES[0])
    assert labels.tolist() == [*range(103), 102]


def test_the_search_finds_every_near_copy_among_thousands():
    random = np.random.default_rng(0)
    references = random.integers(-100, 100, (5000, FINGERPRINT_LENGTH), np.int8)
    queries = references[:500] + random.integers(-27, 27, (500, FINGERPRINT_LENGTH), np.int8)
    pairs = find_similar_pairs(list(map(bytes, queries)), list(map(bytes, references)))
    assert np.unique(pairs, axis=1).tolist() == [list(range(500))] * 2


def test_an_invalid_file_does_not_stop_the_split(distinct_images, tmp_path):
    images = [distinct_images[0]._replace(url=str(tmp_path / "missing.jpg")), *distinct_images[1:]]
    assert create_holdout_split(images) == create_holdout_split(distinct_images)
