"""``wsod.localize``, ``wsod.pretrain`` and ``wsod.probe``: the commands that need no detector."""

import shutil
import socket
import subprocess

import fsspec
import numpy as np
import pytest
import torch
from command_helpers import FIRST_IMAGE, check_cli, read_json_file, wait_until
from conftest import CONTRACAM_SETTINGS, WSTDN_SETTINGS, format_overrides, require
from PIL import Image
from safetensors.torch import load_file
from upath import UPath

import wsod
from wsod.contracam.objects import OBJECT_ARRAYS, read_object_boxes
from wsod.data.store import Store

ITERATIVE_SETTINGS = CONTRACAM_SETTINGS | {"contracam.rounds": 2, "contracam.distil": 0}
PRETRAIN_SETTINGS = CONTRACAM_SETTINGS | {
    "pretrain.trunk": "test_resnet",
    "pretrain.epochs": 3,
    "pretrain.batch": 8,
    "pretrain.side": 32,
    "pretrain.debias": "cycle",
}
WEED_OPTIONS = ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]


def read_arrays(store_url):
    store = Store(UPath(store_url))
    return {name: store.read_rows(name, range(store.row_count)) for name in OBJECT_ARRAYS}


@pytest.fixture
def result(without_ray, scenes, tmp_path):
    return wsod.localize(scenes, tmp_path / "out", settings=ITERATIVE_SETTINGS)


def test_localize_writes_boxes_overlays_and_metrics(result):
    out, store = UPath(result["out"]), Store(UPath(result["store"]))
    coco = read_json_file(out / "boxes.json")
    assert len(coco["images"]) == len(list(out.glob("overlays/*.jpg"))) == 23
    box_count = sum(len(read_object_boxes(store, row)[0]) for row in range(23))
    assert len(coco["annotations"]) == box_count > 0
    assert result["splits"]["trainval"]["whole_image_corloc"] == 0
    assert read_json_file(out / "metrics.json")["splits"] == result["splits"]
    arrays = read_arrays(result["store"])
    assert (arrays["maps"] >= arrays["masks"]).all()


def test_unfinished_store_is_an_error_and_resumes_to_the_same_arrays(result, scenes):
    store, expected = UPath(result["store"]), read_arrays(result["store"])
    for name in ("done/8", "done/16", "maps/c/2/0/0"):  # as after a kill
        (store / name).unlink()
    with pytest.raises(wsod.WsodError, match="not written"):
        Store(store).read_row("backgrounds", 9)
    modification_time = (store / "maps/c/0/0/0").stat().st_mtime_ns
    wsod.localize(scenes, result["out"], settings=ITERATIVE_SETTINGS)
    np.testing.assert_equal(read_arrays(store), expected)
    assert (store / "maps/c/0/0/0").stat().st_mtime_ns == modification_time


@pytest.mark.usefixtures("without_ray")
def test_blank_tiny_and_duplicate_images(scenes, tmp_path):
    (images := tmp_path / "images").mkdir()
    for name in ("a.jpg", "copy.jpg"):
        shutil.copy(scenes / FIRST_IMAGE, images / name)
    for source in (images / "a.jpg", images):
        with pytest.raises(wsod.WsodError, match="two different images"):
            wsod.localize(source, tmp_path / "out", settings=CONTRACAM_SETTINGS)
    Image.new("RGB", (90, 60), "teal").save(images / "blank.png")
    Image.new("RGB", (1, 1)).save(images / "dot.png")
    Image.linear_gradient("L").resize((3, 2)).save(images / "tiny.png")
    result = wsod.localize(images, tmp_path / "out", settings=CONTRACAM_SETTINGS)
    arrays = read_arrays(result["store"])
    assert arrays["boxes"].any((1, 2)).tolist() == [True, False, True, False, True]
    assert not arrays["maps"][[1, 3]].any()
    assert np.array_equal(arrays["maps"][0], arrays["maps"][2])


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3_server(tmp_path, monkeypatch):
    """A real S3 server, and the environment variables that point a client at it."""
    require(shutil.which("weed"), "SeaweedFS's weed")
    services = "master", "volume", "filer", "s3"
    names = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
    sockets = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    ports = {name: reserved.getsockname()[1] for name, reserved in sockets.items()}
    for reserved in sockets.values():
        reserved.close()
    variables = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = ["weed", "server", "-s3", f"-dir={tmp_path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += [*(f"-{name}={port}" for name, port in ports.items()), *WEED_OPTIONS]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(ports["s3.port"]), server)
            yield
        finally:
            server.kill()


@pytest.mark.usefixtures("s3_server")
def test_actors_write_the_same_store_to_s3(result, scenes):
    fsspec.filesystem("s3", skip_instance_cache=True).mkdir("results")
    overrides = format_overrides(ITERATIVE_SETTINGS)
    store_url = check_cli("localize", scenes, "--out=s3://results/run", *overrides).stdout.split()[
        -1
    ]
    assert store_url.startswith("s3://results/run/")
    np.testing.assert_equal(read_arrays(store_url), read_arrays(result["store"]))


def test_pretraining_cycle_gives_a_backbone_for_a_detector_that_uses_objects(
    scenes, tmp_path, request
):
    result = wsod.pretrain(scenes, tmp_path / "ssl", settings=PRETRAIN_SETTINGS, workers=2)
    first, second = (
        load_file(f"{r['encoder']}/trunk.safetensors") for r in (result["first"], result)
    )
    assert not torch.equal(first["body.conv1.0.weight"], second["body.conv1.0.weight"])
    assert result["last"]["step"] == 7

    request.getfixturevalue("without_ray")
    objects = {"objects.proposals": True, "objects.prior": 1, "objects.mixup": 0.5}
    settings = WSTDN_SETTINGS | CONTRACAM_SETTINGS | objects | {"trunk.name": str(tmp_path / "ssl")}
    run = wsod.run(scenes, tmp_path / "run", settings=settings, score=False)
    torch.testing.assert_close(load_file(run.out / "model" / "trunk.safetensors"), second)
    shutil.rmtree(tmp_path / "ssl")
    assert len(run.detector.predict(scenes / FIRST_IMAGE, 0)) > 0


@pytest.mark.usefixtures("without_ray")
def test_probe_requires_one_tag_per_image(scenes, tmp_path):
    with pytest.raises(wsod.WsodError, match="exactly one tag"):
        wsod.probe("test_vit", scenes, settings=CONTRACAM_SETTINGS)
    rows, rng = ["image,tags"], np.random.default_rng(0)
    for index in range(30):
        tag, color = ("red", (200, 0, 0)) if index % 2 else ("blue", (0, 0, 200))
        pixels = (color + rng.integers(55, size=(8, 8, 1))).astype(np.uint8)
        Image.fromarray(pixels).resize((32, 32)).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{tag}")
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    assert wsod.probe("test_vit", tmp_path, settings=CONTRACAM_SETTINGS)["accuracy"]["test"] == 100
