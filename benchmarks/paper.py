"""The paper recipe's speed and memory on the default device. Each figure is a JSON line.

    python benchmarks/paper.py ../shared/tools/baseline_step.py VOC2007

step:    a training step against the baseline's, on the baseline's own batches
stream:  steps fed from real shards, against the same steps with their batches already loaded
predict: prediction with test-time augmentation, against the same model in plain float32
memory:  the peak for a 4000x3000 image with 5,000 proposals
"""

import argparse
import resource
import runpy
import tempfile
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from copy import replace
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from harness import measure_seconds, print_figure
from upath import UPath

import wsod
from wsod.backbones.precision import get_default_device, resolve_precision
from wsod.config.recipes import parse_overrides, resolve_settings
from wsod.data.images import DecodedImage, load_image
from wsod.data.layouts import read_dataset
from wsod.data.splits import choose_train_split
from wsod.models.predictor import ImageInput
from wsod.models.wstdn import pooling
from wsod.models.wstdn.job import WstdnJob, create_wstdn_job
from wsod.models.wstdn.seeds import Seeds, Targets
from wsod.models.wstdn.views import View, build_pixel_view, compute_canvas_size, compute_input_size
from wsod.stages.context import StageContext, WorkingDirectory
from wsod.structures.tensors import move_to_device
from wsod.training.prefetch import prefetch_batches
from wsod.training.trainer import Trainer
from wsod.workflows.pipeline import open_pipeline

DEVICE = get_default_device()
IS_GPU = DEVICE.type == "cuda"


def print_device_figure(figure: str, **values: object) -> None:
    device = torch.cuda.get_device_name() if IS_GPU else f"{torch.get_num_threads()} CPU threads"
    is_bf16 = resolve_precision("auto", DEVICE) == "bf16"
    print_figure(figure=figure, device=device, bf16=is_bf16, **values)


def measure_calls(function: Callable[..., object], inputs: Iterable[tuple]) -> float:
    return measure_seconds(lambda: [function(*arguments) for arguments in inputs])


def create_step_function(job: WstdnJob) -> Callable[[View, Targets], object]:
    return partial(Trainer(job.build_network(DEVICE).train(), job.optimizer_config).take_step, 0)


def create_targets(proposals: torch.Tensor, tags: torch.Tensor, tag_count: int) -> Targets:
    count = len(tags)
    targets = Targets(
        proposals=proposals,
        proposal_mask=torch.ones(proposals.shape[:2], dtype=torch.bool),
        tags=tags,
        tag_ids=tags.argsort(descending=True)[:, :tag_count].contiguous(),
        cam_seeds=Seeds(
            torch.zeros(count, 1, 4), torch.zeros(count, 1).long(), torch.zeros(count, 1)
        ),
        loss_weights=torch.ones(count) / count,
        proposal_priors=torch.ones(proposals.shape[:2]),
    )
    return move_to_device(targets, DEVICE)


def benchmark_step(job: WstdnJob, baseline_file: str, sides: list[int]) -> None:
    baseline = runpy.run_path(baseline_file)
    classes = [str(class_id) for class_id in range(baseline["CLASSES"])]
    take_step = create_step_function(replace(job, images=replace(job.images, classes=classes)))
    take_baseline_step, measure_median = (
        baseline["make_step"](DEVICE.type),
        baseline["median_seconds"],
    )

    def convert_batch(pixels: torch.Tensor, boxes: torch.Tensor, tags: torch.Tensor) -> tuple:
        """The baseline's timer synchronizes with the device of a batch's first item."""
        size = np.array(pixels.shape[:1:-1])
        width, height = compute_canvas_size([size], 8)
        padded = F.pad(pixels * 58 + 114, (0, width - size[0], 0, height - size[1]))
        inputs = padded.permute(0, 2, 3, 1).clamp(0, 255).byte().contiguous()
        extents = boxes.new_tensor(size).repeat(len(boxes), 1)
        targets = create_targets(boxes / extents[0].repeat(2), tags, job.batches.max_tag_count)
        return inputs, View(inputs, None, extents / 8), targets

    warmup, count = (5, 20) if IS_GPU else (1, 1)
    for side in sides:
        batches = [
            baseline["make_batch"](side, 2, 2000, DEVICE.type) for _ in range(warmup + count)
        ]
        converted = [convert_batch(*batch) for batch in batches]
        ours = measure_median(lambda batch: take_step(*batch[1:]), converted, warmup)
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # PyTorch's defaults
            theirs = measure_median(take_baseline_step, batches, warmup)
        print_device_figure(
            "step", side=side, ms=1e3 * ours, baseline_ms=1e3 * theirs, ratio=theirs / ours
        )


def benchmark_stream(job: WstdnJob) -> None:
    take_step, (warmup, count) = create_step_function(job), (30, 200) if IS_GPU else (0, 2)
    loaded = [move_to_device(job.load_batch(step), DEVICE) for step in range(warmup + count)]
    measure_calls(take_step, loaded)
    ideal = measure_calls(take_step, loaded[warmup:])
    streamed = prefetch_batches(job.load_batch, range(warmup + count), DEVICE, allow_processes=True)
    measure_calls(take_step, islice(streamed, warmup))  # the loader processes start meanwhile
    actual = measure_calls(take_step, islice(streamed, count))
    print_device_figure("stream", ms=1e3 * actual / count, share_of_rate=ideal / actual)


def create_untrained_detector(
    context: StageContext, job: WstdnJob, overrides: dict
) -> wsod.Detector:
    state = replace(job, compile_losses=False).build_network(torch.device("cpu")).state_dict()
    return wsod.Detector(job.save_model(context.with_settings(overrides), state, "model"))


def detect_objects(detector: wsod.Detector, samples: list[tuple[DecodedImage, np.ndarray]]) -> None:
    inputs = [ImageInput(lambda image=image: image, proposals=boxes) for image, boxes in samples]
    for _, candidates in detector.predictor.score_images(inputs):
        detector.predictor.select_detections(candidates)


def benchmark_prediction(context: StageContext, job: WstdnJob) -> None:
    count, seconds = 12 if IS_GPU else 1, {}
    samples = [(job.images.load_image(i), job.images.read_proposals(i)) for i in range(count)]
    for precision in ("auto", "fp32"):
        detector, without_triton = (
            create_untrained_detector(context, job, {"precision": precision}),
            nullcontext(),
        )
        if precision == "fp32":
            detector.predictor.network.to(memory_format=torch.contiguous_format)
            without_triton = patch.object(pooling, "has_triton", lambda device: False)
        with without_triton:
            if IS_GPU:  # cuDNN selects its kernels for each shape
                detect_objects(detector, samples)
            seconds[precision] = measure_seconds(partial(detect_objects, detector, samples)) / count
    ours, plain = seconds.values()
    print_device_figure("predict", ms=1e3 * ours, plain_ms=1e3 * plain, ratio=plain / ours)


def benchmark_memory(context: StageContext, job: WstdnJob) -> None:
    """On a CPU the peak is the process's, so run this figure alone."""

    def get_peak_gigabytes() -> float:
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return (torch.cuda.max_memory_allocated() if IS_GPU else resident) / 1e9

    if IS_GPU:
        torch.cuda.reset_peak_memory_stats()
    image = load_image(np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8))
    corners = torch.rand(1, 5000, 2) * 0.6
    boxes = torch.cat([corners, corners + 0.02 + 0.38 * torch.rand(1, 5000, 2)], -1)
    largest = {"trunk.scales": [1200], "predict.proposals": 5000, "predict.flip": False}
    detect_objects(create_untrained_detector(context, job, largest), [(image, boxes[0].numpy())])
    predict_gigabytes = get_peak_gigabytes()

    sizes = [compute_input_size(image.size, 1200, 0, 8)]
    view = build_pixel_view([image.rgb], sizes, [False], compute_canvas_size(sizes, 8), 8)
    targets = create_targets(boxes, torch.eye(1, len(job.images.classes)), 1)
    measure_calls(create_step_function(job), [(move_to_device(view, DEVICE), targets)] * 2)
    print_device_figure("memory", predict_gb=predict_gigabytes, train_gb=get_peak_gigabytes())


def main() -> None:
    figures = ["memory", "step", "stream", "predict"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("baseline")
    parser.add_argument("data")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=figures, default=figures)
    parser.add_argument("--sides", nargs="+", type=int, default=[480, 688, 1200])
    args = parser.parse_args()
    dataset, settings = (
        read_dataset(args.data),
        resolve_settings("paper", parse_overrides(args.settings)),
    )
    with tempfile.TemporaryDirectory() as directory:
        with open_pipeline(dataset) as pipeline:
            outputs = WorkingDirectory(UPath(directory))
            context = pipeline.create_context(choose_train_split(dataset), settings, outputs)
            job = create_wstdn_job(context)
        benchmarks = {
            "memory": partial(benchmark_memory, context, job),
            "step": partial(benchmark_step, job, args.baseline, args.sides),
            "stream": partial(benchmark_stream, job),
            "predict": partial(benchmark_prediction, context, job),
        }
        for figure in args.only:
            benchmarks[figure]()


if __name__ == "__main__":
    main()
