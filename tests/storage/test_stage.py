import pickle
from copy import replace
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pytest
from upath import UPath

from wsod.config.settings import TrainSettings
from wsod.data.store import Store
from wsod.storage.stage import Stage, exclude_from_key


@dataclass(frozen=True)
class ExampleStage(Stage):
    name = "example"
    seed: int
    array: np.ndarray
    settings: TrainSettings
    path: UPath
    store: Store
    location: str = exclude_from_key()

    @cached_property
    def loaded(self):
        return object()


STAGE = ExampleStage(
    seed=0,
    array=np.zeros(4, np.int32),
    settings=TrainSettings(),
    path=UPath("/cache/a"),
    store=Store(UPath("/cache/b")),
    location="first",
)
CHANGES = [
    ("seed", 1),
    ("array", np.ones(4, np.int32)),
    ("array", np.zeros(4, np.float32)),
    ("array", np.zeros((2, 2), np.int32)),
    ("settings", TrainSettings(flip=False)),
    ("path", UPath("/cache/c")),
    ("store", Store(UPath("/cache/c"))),
]


def test_every_field_changes_the_key():
    assert {name for name, _ in CHANGES} == {item.name for item in fields(STAGE) if item.compare}
    keys = {STAGE.key, *(replace(STAGE, **{name: value}).key for name, value in CHANGES)}
    assert len(keys) == 1 + len(CHANGES)


@pytest.mark.parametrize(("attribute", "value"), [("name", "other"), ("version", 2)])
def test_name_and_version_change_the_key(monkeypatch, attribute, value):
    key = STAGE.key
    monkeypatch.setattr(ExampleStage, attribute, value)
    assert replace(STAGE).key != key


def test_cache_location_and_excluded_fields_do_not_change_the_key():
    moved = replace(
        STAGE, path=UPath("memory://x/a"), store=Store(UPath("/y/b")), location="second"
    )
    assert moved.key == STAGE.key


def test_input_without_a_key_is_refused():
    with pytest.raises(TypeError, match="type object has no cache key"):
        _ = replace(STAGE, seed=object()).key


def test_pickling_sends_the_fields_without_what_was_loaded():
    assert STAGE.loaded
    restored = pickle.loads(pickle.dumps(STAGE))
    assert "loaded" not in vars(restored)
    assert (restored.key, restored.location) == (STAGE.key, "first")
