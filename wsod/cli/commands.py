"""The commands that run on this machine or on a Ray cluster that it joins."""

import json
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import wsod
from wsod.cli.arguments import (
    Address,
    AsJson,
    Assignments,
    Data,
    DataOverride,
    Images,
    Model,
    Out,
    Recipe,
    Spec,
    Workers,
    parse_settings,
)
from wsod.cli.printing import format_scores, print_dataset_summary, print_fields
from wsod.errors import raise_input_errors

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def print_version(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Learn where objects are from images that only say what is in them."""
    if version:
        print(f"wsod {wsod.__version__}")
        raise Exit


@app.command("train", help="Like run, but stop once the model is written.")
@app.command("run")
def run_recipe(
    context: Context,
    data: Data,
    settings: Assignments = None,
    out: Out = None,
    recipe: Recipe = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Train a detector, score it and write a report. The same command again resumes."""
    overrides, score = parse_settings(settings), context.info_name != "train"
    run = wsod.run(
        data, out, recipe=recipe, settings=overrides, workers=workers, address=address, score=score
    )
    scores = {
        title: f"{value} on {run.metrics['train_split' if title == 'CorLoc' else 'test_split']}"
        for title, value in format_scores(run.metrics).items()
    }
    print_fields(scores | {"model": run.out / "model", "report": run.report if score else None})


@app.command("inspect")
def inspect_dataset(data: Data, as_json: AsJson = False) -> None:
    """Show what a data set holds, and every problem with it."""
    summary = wsod.inspect(data, strict=False)
    if as_json:
        print(json.dumps(summary))
    else:
        print_dataset_summary(summary)
    raise_input_errors(summary["problems"], len(summary["problems"]))


@app.command("prepare")
def prepare_cache(
    data: Data, settings: Assignments = None, recipe: Recipe = None, address: Address = None
) -> None:
    """Compute shards and tokens into the cache."""
    result = wsod.prepare(data, recipe=recipe, settings=parse_settings(settings), address=address)
    print_fields(result | {"seconds": None})


@app.command("predict")
def predict_boxes(
    model: Model,
    images: Images,
    out: Annotated[str, Option(help="The COCO file to write.")] = "detections.json",
    min_score: Annotated[
        float | None, Option(min=0, max=1, help="Default: the model's own. 0 keeps the top 100.")
    ] = None,
    draw: Annotated[bool, Option("--draw", help="Also write the images with boxes.")] = False,
) -> None:
    """Detect objects in images."""
    count = wsod.predict(model, images, out, min_score, draw)
    print_fields({"images": count, "detections": out, "drawn": f"{out[:-5]}/" if draw else None})


@app.command("label")
def label_dataset(
    model: Model,
    data: Data,
    out: Annotated[str, Option(help="A directory, or for COCO a .json file.")],
    format: Annotated[str, Option(help="coco, voc or yolo.")] = "coco",
    min_score: Annotated[
        float | None, Option(min=0, max=1, help="Default: calibrated on the tags.")
    ] = None,
) -> None:
    """Write boxes for tagged images, and list the least certain for review."""
    result = wsod.label(model, data, out, format, min_score)
    print_fields(
        {
            "images": result["images"],
            "boxes": result["boxes"],
            "threshold": result["min_score"],
            "labels": out,
            "review": result["review_file"],
        }
    )
    print("\nleast certain")
    rows = result["review"][:5]
    print_fields(
        {row["image"]: f"{row['tag']} {row['certainty']:.2f}" for row in rows}, indent="  "
    )


@app.command("export")
def export_model(
    model: Model,
    out: Annotated[str, Option(help="The file to write.")] = "model.onnx",
    shape: Annotated[tuple[int, int], Option(help="The images' width and height.")] = (4, 3),
) -> None:
    """Write a detector as ONNX."""
    width, height = wsod.export(model, out, shape)
    print_fields({"model": out, "input": f"uint8 RGB [{height},{width},3]"})


@app.command("tune")
def run_sweep(
    spec: Spec,
    settings: Assignments = None,
    data: DataOverride = None,
    out: Out = None,
    recipe: Recipe = None,
    address: Address = None,
) -> None:
    """Run a sweep. The same command again resumes."""
    result = wsod.tune(
        spec, data, out, recipe=recipe, settings=parse_settings(settings), address=address
    )
    files = {name: f"{result['out']}/{name}" for name in ("results.csv", "report.html", "model")}
    print_fields({"best": result["best"], result["metric"]: result["score"]} | files)


@app.command("eval")
def evaluate_model(
    model: Model,
    data: Data,
    settings: Assignments = None,
    split: Annotated[str | None, Option(help="Default: the held-out split.")] = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on a data set."""
    metrics = wsod.evaluate(model, data, split, settings=parse_settings(settings), address=address)
    if as_json:
        print(json.dumps(metrics))
    else:
        scored = f"{metrics['split']} ({metrics['images']} images)"
        print_fields({"split": scored, "protocol": metrics["protocol"]} | format_scores(metrics))


@app.command("localize")
def localize_objects(
    images: Images, settings: Assignments = None, out: Out = None, address: Address = None
) -> None:
    """Find objects in images that have no tags."""
    result = wsod.localize(images, out, settings=parse_settings(settings), address=address)
    scores = {
        f"{title} on {split}": f"{metrics[key]:.1f}"
        for split, metrics in result["splits"].items()
        for key, title in (("corloc", "label-free CorLoc"), ("mask_iou", "mask IoU"))
        if metrics[key] is not None
    }
    files = {name: f"{result['out']}/{name}" for name in ("boxes.json", "overlays")}
    print_fields(scores | files | {"store": result["store"]})


@app.command("pretrain")
def pretrain_encoder(
    images: Images,
    settings: Assignments = None,
    out: Out = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Train an encoder with MoCo v2 or BYOL. The same command again resumes."""
    overrides = parse_settings(settings)
    result = wsod.pretrain(images, out, settings=overrides, workers=workers, address=address)
    print_fields({"encoder": result["encoder"]})


@app.command("probe")
def probe_encoder(
    encoder: Annotated[str, Argument(help="An encoder directory, or a timm model.")],
    data: Data,
    settings: Assignments = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Score an encoder by a linear classifier on its features."""
    metrics = wsod.probe(encoder, data, settings=parse_settings(settings), address=address)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_fields(metrics["accuracy"] | {"background gap": metrics["background_gap"]})


@app.command("ui")
def serve_mlflow(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Browse the runs in MLflow, on loopback."""
    from wsod.runtime.ui import serve_ui

    serve_ui(port)
