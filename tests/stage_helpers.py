"""Stage contexts that run in the test's process, without Ray or MLflow."""

from upath import UPath

from wsod.config.recipes import resolve_settings
from wsod.data.image_files import scan_image_files
from wsod.data.layouts import read_dataset
from wsod.stages.context import PhaseTimer, StageContext, WorkingDirectory
from wsod.stages.executor import LocalExecutor
from wsod.stages.image_set import ImageSet
from wsod.stages.sharding import ensure_shards
from wsod.storage import get_cache_directory


def create_context(data, overrides, *, cache_directory=None, output_directory=None, rows=None):
    """Return a context for ``rows`` of the data set, by default its ``trainval`` split."""
    dataset, settings = read_dataset(data), resolve_settings(None, overrides)
    files, executor = scan_image_files(dataset.images), LocalExecutor()
    cache_directory = UPath(cache_directory or get_cache_directory())
    uses_proposals = "wstdn" in (settings.architecture, *settings.label_sources)
    proposals = settings.proposals if uses_proposals else None
    images = ImageSet.from_dataset(
        dataset,
        files,
        ensure_shards(dataset.images, files, proposals, cache_directory, executor),
        rows=list(rows or dataset.get_split_indices("trainval")),
        classes=None,
        include_difficult=True,
    )
    outputs = WorkingDirectory(UPath(output_directory or cache_directory))
    return StageContext(images, settings, executor, cache_directory, PhaseTimer(), outputs)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}
