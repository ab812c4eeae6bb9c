"""Sweep files are validated before any trial starts."""

import pytest
import yaml

import wsod
from wsod.config.job_file import BUNDLED_JOBS, read_job
from wsod.config.sweep import Sweep
from wsod.data.cards import CARDS


@pytest.mark.parametrize("recipe", [None, "paper"])
@pytest.mark.parametrize("name", BUNDLED_JOBS)
def test_bundled_files_are_valid(name, recipe):
    job = read_job(name, recipe=recipe)
    assert job.data in CARDS
    if isinstance(job, Sweep):
        settings = [job.resolve_trial_settings(v.overrides) for v in job.generate_variants()]
        assert len(set(settings)) == len(settings)
        assert {each.architecture for each in settings} == {"wstdn"}


@pytest.mark.parametrize(
    ("spec", "expected_cause"),
    [
        ({"grid": {"refine.stage": [1]}}, "nearest is 'refine.stages'"),
        ({"grid": {"refine.stages": [1, 99]}}, "refine.stages=99"),
        ({"grid": {"refine.stages": 3}}, "grid.refine.stages"),
        ({"grid": {"retrain.pastes": [1]}}, "retrain.pastes has no effect"),
        ({"rows": {"a": {"seed": 1}}, "seed": [1]}, "nearest is 'seeds'"),
        ({"optuna": {"refine.delta": {"low": 0, "high": 2}}}, "refine.delta=2"),
        ({"random": {"train.lr": {"low": "1e-2", "high": "1e-4"}}}, "train.lr: low must be below"),
        ({"rows": {"a": {}}, "metric": "loss"}, "metric=loss"),
        ({"rows": {"a": {}}, "settings": {"data.test_split": "test"}}, "never uses the test"),
        ({"grid": {"seed": list(range(101)), "train.steps": list(range(100))}}, "at most"),
    ],
)
def test_invalid_file_names_its_key_before_any_trial(scenes, tmp_path, spec, expected_cause):
    (path := tmp_path / "sweep.yaml").write_text(yaml.safe_dump(spec))
    with pytest.raises(wsod.WsodError, match=expected_cause):
        wsod.tune(path, scenes, tmp_path / "out", recipe="wstdn")
    assert not (tmp_path / "out").exists()


def test_random_samples_are_seeded_and_in_range(tmp_path):
    space = {
        "train.lr": {"low": "1e-4", "high": 0.1, "log": True},
        "retrain.pastes": {"low": 1, "high": 3},
    }
    (path := tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"random": space}))
    first, second = (list(read_job(path, "data").generate_variants()) for _ in range(2))
    assert first == second
    assert {variant.overrides["retrain.pastes"] for variant in first} == {1, 2, 3}
    assert all(1e-4 <= variant.overrides["train.lr"] <= 0.1 for variant in first)
