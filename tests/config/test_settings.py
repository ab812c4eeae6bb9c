import runpy
import sqlite3
import tarfile
from contextlib import closing

import pytest
from conftest import ROOT

from wsod import WsodError
from wsod.config.recipes import (
    DEFAULTS,
    RECIPES,
    flatten_settings,
    format_override,
    parse_overrides,
    resolve_settings,
)


def resolve_arguments(arguments, recipe=None, extra_components=()):
    return resolve_settings(recipe, parse_overrides(arguments.split()), extra_components)


def test_arguments_become_typed_settings():
    arguments = ["seed=3", "train.lr=1e-4", "trunk.scales=[320, 480]", "train.clip=null"]
    arguments += ["refine.mtr=false", "data.test_split=2007"]
    settings = resolve_settings("paper", parse_overrides(arguments))
    assert (settings.seed, settings.train.lr, settings.trunk.scales) == (3, 1e-4, (320, 480))
    assert (settings.refine.mtr, settings.data.test_split) == (False, "2007")
    assert (settings.train.clip, settings.train.batch) == (None, 2)


def test_nested_and_dotted_overrides_are_equivalent():
    nested = resolve_settings(None, {"train": {"lr": 0.5}, "seed": 1})
    assert nested == resolve_settings(None, {"train.lr": 0.5, "seed": 1}) != resolve_settings()


@pytest.mark.parametrize("recipe", RECIPES)
def test_complete_record_of_settings_is_accepted(recipe):
    settings = resolve_settings(recipe)
    record = flatten_settings(settings.model_dump(mode="json"))
    arguments = [f"{key}={format_override(value)}" for key, value in record.items()]
    assert resolve_settings(None, record) == settings
    assert resolve_settings(None, parse_overrides(arguments)) == settings


def test_record_that_0_5_0_logged_is_accepted(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/release-0.5.0.tar.xz") as archive:
        archive.extract("home/mlflow.db", tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "home/mlflow.db")) as database:
        arguments = [f"{k}={v}" for k, v in database.execute("SELECT key, value FROM params")]
    assert {"retrain.boxes=regions", "head.width=128", "train.lr=0.001"} < set(arguments)
    settings = resolve_settings(None, parse_overrides(arguments))
    assert (settings.architecture, settings.label_sources) == ("dense", ("cams",))
    assert (settings.retrain.lr, settings.retrain.batch) == (3e-3, 4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_other_setting_changes_the_architecture_or_the_label_sources(recipe):
    expected, accepted_count = resolve_settings(recipe), 0
    for key, value in flatten_settings(expected).items():
        try:
            settings = resolve_settings(recipe, {key: value})
        except WsodError as error:
            assert f"{key} has no effect" in str(error)
            continue
        accepted_count += 1
        assert settings.architecture == expected.architecture
        assert settings.label_sources == expected.label_sources
    assert 20 < accepted_count < len(DEFAULTS)


@pytest.mark.parametrize(
    ("recipe", "argument", "remedy"),
    [
        ("fast", "refine.bbm=false", "--recipe wstdn, or add label_sources=wstdn"),
        ("best", "train.proposals=9", "--recipe wstdn"),
        ("fast", "trunk.frozen=false", "--recipe wstdn"),
        ("wstdn", "retrain.rounds=3", "architecture=dense"),
        ("wstdn", "label_sources=cams", "architecture=dense"),
        ("paper", "predict.zoom=1.2", "architecture=dense"),
        ("fast", "contracam.bank=8", r"objects\.\*"),
        ("fast", "pretrain.epochs=1", "wsod pretrain"),
    ],
)
def test_unread_setting_is_refused_with_a_remedy(recipe, argument, remedy):
    with pytest.raises(WsodError, match=f"{argument.partition('=')[0]} has no effect.*{remedy}"):
        resolve_arguments(argument, recipe)


def test_each_remedy_makes_its_setting_valid():
    assert not resolve_arguments("refine.bbm=false", "wstdn").refine.bbm
    assert not resolve_arguments("refine.bbm=false label_sources=wstdn").refine.bbm
    assert resolve_arguments("retrain.rounds=3 architecture=dense", "wstdn").retrain.rounds == 3
    assert resolve_arguments("contracam.bank=8 objects.prior=0.5").contracam.bank == 8
    assert resolve_arguments("pretrain.epochs=1", None, ["pretrain"]).pretrain.epochs == 1


def test_recipe_wstdn_differs_from_fast_only_in_its_architecture():
    changes = flatten_settings(resolve_settings("wstdn")).items() - DEFAULTS.items()
    assert dict(changes) == {"recipe": "wstdn", "architecture": "wstdn", "label_sources": ()}


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize(
    ("value", "architecture", "label_sources"),
    [("regions", "dense", ("cams",)), ("head", "dense", ("wstdn",)), ("none", "wstdn", ())],
)
def test_retrain_boxes_selects_architecture_and_sources(recipe, value, architecture, label_sources):
    settings = resolve_arguments(f"retrain.boxes={value}", recipe)
    assert (settings.architecture, settings.label_sources) == (architecture, label_sources)


@pytest.mark.parametrize(
    ("arguments", "learning_rate", "batch_size"),
    [
        ("", 3e-3, 16),
        ("train.lr=0.001 train.batch=8", 1e-3, 8),
        ("train.lr=0.001 retrain.lr=0.5", 0.5, 16),
        ("train.lr=0.001 train.batch=8 label_sources=wstdn", 3e-3, 16),
    ],
)
def test_train_settings_set_the_dense_detector_unless_wstdn_runs(
    arguments, learning_rate, batch_size
):
    dense = resolve_arguments(arguments).retrain
    assert (dense.lr, dense.batch) == (learning_rate, batch_size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.epoch=3", "nearest is 'train.epochs'"),
        ("epochs=3", "nearest is 'train.epochs'"),
        ("train=3", "no setting 'train'"),
        ("train.epochs=0", "train.epochs=0: input should be greater"),
        ("train.lr=nan", "train.lr=nan"),
        ("head.context=lstm", "'wstdn'"),
        ("head.attention_heads=3", "must divide"),
        ("refine.stages=12", "refine.delta must be below"),
        ("refine.stages=0", "regression=none"),
        ("proposals.files=a.mat", "proposals.convention"),
        ("recipe=slow", "choose one of fast, best, wstdn, paper"),
        ("architecture=yolo", "architecture.*dense.*wstdn"),
        ("label_sources=cams,masks", "label_sources.*cams.*wstdn"),
        ("retrain.boxes=all", "choose one of regions, head, none"),
        ("retrain.boxes=head architecture=wstdn", "retrain.boxes sets architecture"),
        ("seed", "key=value"),
        ("trunk.cells=9000 predict.zoom=2", "predict.zoom would give an image over 16384"),
        ("trunk.name=s3://me:hush@bucket/x", "^(?!.*hush).*holds a secret"),
    ],
)
def test_invalid_setting_is_refused_by_name(arguments, message):
    with pytest.raises(WsodError, match=message):
        resolve_arguments(arguments)


def test_giving_trunk_cells_disables_the_higher_resolution():
    assert resolve_settings().retrain.small_cells == 1600
    assert resolve_arguments("trunk.cells=768").retrain.small_cells is None
    assert resolve_arguments("trunk.cells=768 retrain.small_cells=900").retrain.small_cells == 900


def test_epochs_take_precedence_over_steps():
    assert resolve_settings("paper").train.get_step_count(5011, 2, default=7) == 90_000
    assert resolve_arguments("train.epochs=3", "paper").train.get_step_count(11, 2, default=7) == 17
    assert resolve_settings().train.get_step_count(11, 2, default=7) == 7


def test_settings_page_is_current():
    expected = runpy.run_path(str(ROOT / "docs" / "settings.py"))["render_page"]()
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == expected
