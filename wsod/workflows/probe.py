"""``wsod probe``: a linear classifier on the mean features of ``contracam.encoder``."""

from wsod.config.settings import Settings
from wsod.data.splits import choose_train_split
from wsod.evaluation.probe import ProbeMetrics, fit_linear_probe, get_image_labels
from wsod.workflows.pipeline import Pipeline


def probe_encoder(pipeline: Pipeline, settings: Settings) -> ProbeMetrics:
    dataset, indices = pipeline.dataset, range(len(pipeline.files))
    get_image_labels(dataset)  # raises before any encoding unless each image has one tag
    train_split = choose_train_split(dataset, settings.data.train_split)
    context = pipeline.create_context(None, settings)
    encoder = context.fetch_backbone(settings.contracam.encoder)
    tokens = context.encode_images(encoder, settings.contracam.cells)
    summaries = tokens.read_rows("summary", indices)
    return fit_linear_probe(summaries[:, encoder.width :], dataset, train_split)
