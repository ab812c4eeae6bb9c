import pytest
import yaml
from conftest import ROOT

from wsod import WsodError
from wsod.config.job_file import read_job
from wsod.config.recipes import resolve_settings
from wsod.config.sweep import Sweep


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, **arguments):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": "voc2007"} | content))
        return read_job(tmp_path / "job.yaml", **arguments)

    return write_and_read


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("jobs/*.yaml")))
def test_bundled_job_resolves_for_every_variant(name):
    job = read_job(name)
    if not isinstance(job, Sweep):
        expected = "wstdn" if name.endswith("paper") else "dense"
        assert resolve_settings(job.recipe, job.settings).architecture == expected
        return
    variants = [job.resolve_trial_settings(overrides) for _, overrides in job.generate_variants()]
    assert len(set(variants)) > 1
    assert {settings.architecture for settings in variants} == {"wstdn"}


def test_arguments_take_precedence_over_the_file(read_content):
    content = {"recipe": "fast", "settings": {"seed": 1, "train": {"lr": 0.5}}}
    job = read_content(content, data="other", recipe="best", overrides={"seed": 2})
    assert (job.data, job.recipe) == ("other", "best")
    assert job.settings == {"seed": 2, "train.lr": 0.5}


def test_variants_are_the_product_of_rows_grid_and_samples(read_content):
    content = {
        "rows": {"a": None, "b": {"train": {"flip": False}}},
        "grid": {"retrain.rounds": [1, 2, 3]},
        "random": {"train.lr": {"low": "1e-4", "high": "1e-2", "log": True}},
        "samples": 4,
    }
    variants = list(read_content(content).generate_variants())
    assert len({variant.name for variant in variants}) == 2 * 3 * 4
    assert all(1e-4 <= variant.overrides["train.lr"] <= 1e-2 for variant in variants)
    assert variants[-1].name.startswith("b retrain.rounds=3 train.lr=")
    assert variants[-1].overrides["train.flip"] is False


def test_integer_range_includes_both_bounds(read_content):
    sweep = read_content({"random": {"retrain.rounds": {"low": 1, "high": 3}}})
    values = [variant.overrides["retrain.rounds"] for variant in sweep.generate_variants()]
    assert set(values) == {1, 2, 3} and {*map(type, values)} == {int}


def test_row_that_sets_trunk_cells_fixes_the_resolution_of_the_others(read_content):
    sweep = read_content({"rows": {"default": {}, "fine": {"trunk.cells": 1024}}})
    assert sweep.resolve_trial_settings({}).retrain.small_cells is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"data": None}, "names no data"),
        ({"worker": 2}, "nearest is 'workers'"),
        ({"settings": {"head.width": 8}}, "head.width has no effect"),
        ({"settings": [1]}, "settings"),
        ({"seeds": [0]}, "needs rows, grid, random or optuna"),
        ({"grid": {"head.width": [8]}}, "trial 'head.width=8': head.width has no effect"),
        ({"grid": {"data.test_split": ["a"]}}, "data.test_split cannot vary"),
        ({"grid": {"seed": [0]}, "optuna": {"seed": [0]}}, "optuna cannot be combined"),
        ({"grid": {"seed": [0]}, "asha": True, "points": 1}, "asha needs at least 2"),
        ({"optuna": {"retrain.rounds": {"low": 0, "high": 3}}}, "retrain.rounds=0"),
        ({"random": {"train.lr": {"low": 2, "high": 1}}}, "low must be below high"),
        ({"random": {"train.lr": 3}}, "list of choices, or low and high"),
        ({"random": {"train.lr": []}}, "list of choices, or low and high"),
        ({"random": {"seed": [0]}, "samples": 10_001}, "at most 10000 trials"),
    ],
)
def test_invalid_job_is_refused(read_content, content, message):
    with pytest.raises(WsodError, match=message):
        read_content(content)
