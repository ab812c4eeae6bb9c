"""A sweep's table and page."""

from typing import Any

import pandas as pd

from wsod.config.recipes import format_override
from wsod.evaluation.figures import plot_score_curves, to_data_url
from wsod.evaluation.report import TEMPLATES
from wsod.evaluation.visualization import draw_thumbnail, render_contact_sheet, sample_indices
from wsod.models.architecture import load_architecture
from wsod.models.stored_model import StoredModel
from wsod.stages.context import StageContext
from wsod.sweeps.trial import METRIC_TITLES, SAMPLES_FILE, Trial, TrialRunner

MAX_CURVES = 10  # of the best variants


class VariantSummary:
    """Each metric's mean and sample standard deviation over a variant's finished seeds."""

    def __init__(self, name: str, all_trials: list[Trial]) -> None:
        self.name, self.trials = name, [trial for trial in all_trials if trial.name == name]
        self.finished = [trial for trial in self.trials if trial.status == "finished"]
        last_points = [trial.points[-1] for trial in self.finished]
        scores = pd.DataFrame(last_points, columns=METRIC_TITLES, dtype=float)
        self.means = scores.mean().dropna().round(2).to_dict()
        self.deviations = scores.std().dropna().to_dict()

    def compute_curve(self, metric: str) -> dict[float, float]:
        """Return the mean over seeds at each step."""
        points = [point for trial in self.trials for point in trial.points]
        table = pd.DataFrame(points, columns=["step", metric]).dropna()
        return table.groupby("step")[metric].mean().to_dict()


def build_table_row(trial: Trial) -> dict[str, Any]:
    return {
        **trial.model_dump(include={"name", "seed", "status"}),
        **dict.fromkeys([*METRIC_TITLES, "step"]),
        **(trial.points[-1] if trial.points else {}),
        **{k: v if isinstance(v, float) else format_override(v) for k, v in trial.changes.items()},
        **trial.model_dump(include={"seconds", "mlflow_run", "error"}),
    }


def render_sweep_report(
    runner: TrialRunner,
    summaries: list[VariantSummary],
    ranking: list[VariantSummary],
    context: StageContext,
    model: StoredModel,
) -> str:
    """``ranking`` starts with the best variant. ``context`` and ``model`` are its first seed's."""
    dataset, best = runner.pipeline.dataset, ranking[0]
    images = dataset.get_split_images(runner.train_split)
    indices, caption, figure = sample_indices(len(images)), None, None
    if explanation := load_architecture(model.settings).create_figure(model, context, indices):
        caption, boxes = explanation
        urls = (images[index].url for index in indices)
        thumbnails = list(map(draw_thumbnail, urls, boxes, strict=True))
        figure = to_data_url(render_contact_sheet(thumbnails))
    plotted = [summary for summary in ranking if any(t.points for t in summary.trials)]
    panels = {
        METRIC_TITLES[key]: {s.name: s.compute_curve(key) for s in plotted[:MAX_CURVES]}
        for key in (runner.metric, "corloc")
        if key in best.means
    }
    return TEMPLATES.get_template("sweep.html").render(
        name=context.outputs.directory.name,
        settings=model.settings,
        runner=runner,
        dataset=dataset,
        summaries=summaries,
        best=best,
        titles=METRIC_TITLES,
        curves=plot_score_curves(panels) if runner.sweep.evaluation_count > 1 else None,
        detections=to_data_url((best.finished[0].directory / SAMPLES_FILE).read_bytes()),
        caption=caption,
        figure=figure,
    )
