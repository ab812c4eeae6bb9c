"""Which trials are still to run: those of a list, or as many of Optuna's as are missing."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from upath import UPath

from wsod.config.sweep import Range, Variant, format_variant
from wsod.errors import WsodError
from wsod.models.architecture import load_architecture
from wsod.progress import log_notice, show_progress
from wsod.runtime.executor import RayExecutor
from wsod.runtime.tuning import Config, run_trials
from wsod.storage import compute_hash, read_text, write_json
from wsod.storage.files import list_files
from wsod.structures.executor import WorkerGroup
from wsod.sweeps.trial import Trial, TrialRunner
from wsod.workflows.pipeline import Pipeline
from wsod.workflows.training import plan_training


@dataclass(frozen=True)
class Search(TrialRunner):
    """A config is a listed variant with one seed, or else a choice of Optuna's with all seeds."""

    @property
    def _optuna_directory(self) -> UPath:
        space = self.sweep.model_dump(mode="json", include={"optuna", "settings", "recipe"})
        return self.directory / f"optuna-{compute_hash(space)[:8]}"

    def list_configs(self) -> list[Config]:
        """For Optuna, list those that it has suggested so far. It replaces any that is damaged."""
        if not self.sweep.optuna:
            variants, seeds = self.sweep.generate_variants(), self.sweep.trial_seeds
            return [{"variant": list(v), "seed": seed} for v in variants for seed in seeds]
        configs = []
        for name in list_files(self._optuna_directory):
            with suppress(ValueError):
                configs.append(json.loads(read_text(self._optuna_directory / name)))
        return configs

    def open_trials(self, config: Config) -> list[Trial]:
        if not self.sweep.optuna:
            return [self.open_trial(Variant(*config["variant"]), config["seed"])]
        overrides = {
            key: config[key] if isinstance(domain, Range) else domain[config[key]]
            for key, domain in self.sweep.optuna.items()
        }
        variant = Variant(format_variant(overrides), overrides)
        return [self.open_trial(variant, seed) for seed in self.sweep.trial_seeds]

    def run_remaining(self, pipeline: Pipeline) -> None:
        sweep, configs = self.sweep, self.list_configs()
        unfinished = {}  # by directory, since variants with equal settings are one trial
        for config in configs:
            if trials := [trial for trial in self.open_trials(config) if not trial.is_complete]:
                unfinished[trials[0].directory] = self._prepare_trial(pipeline, trials[0]), config
        # The longest first, so that none runs alone at the end.
        pending = [config for _, config in sorted(unfinished.values(), key=lambda pair: -pair[0])]
        if new_count := max(sweep.samples - len(configs), 0) if sweep.optuna else 0:
            self._prepare_trial(pipeline, self.open_trial(Variant("", {}), sweep.trial_seeds[0]))
        elif not pending:
            return
        assert isinstance(pipeline.executor, RayExecutor)
        pipeline.executor.reserve_cluster()
        done_count = len(configs) - len(pending)
        with show_progress("trials", len(configs) + new_count, done_count) as advance:
            on_end = partial(self._record_end, advance)
            run = partial(run_trials, sweep, self._run_config, on_end, self.directory)
            if pending:
                run(pending)
            if new_count:
                scores = [
                    (c, self._compute_score(self.open_trials(c))) for c in self.list_configs()
                ]
                run([{}] * new_count, scores)

    def _compute_score(self, trials: list[Trial]) -> float:
        """Return the mean of the seeds' last scores, or -1 if none has a score."""
        return fmean([trial.points[-1][self.metric] for trial in trials if trial.points] or [-1])

    def _prepare_trial(self, pipeline: Pipeline, trial: Trial) -> int:
        """Run the stages that trials may share, with every CPU. Return the job's relative cost."""
        with suppress(WsodError):  # the trial itself will fail, and record the cause
            context, job = plan_training(self.create_context(pipeline, trial))
            settings = context.settings
            if load_architecture(settings).predicts_from_cached_tokens(settings):
                pipeline.create_context(self.validation_split, settings).encode_images(job.backbone)
            return job.relative_cost
        return 0

    def _run_config(
        self, config: Config, worker_group: WorkerGroup | None, report: Callable[[float], None]
    ) -> None:
        trials = self.open_trials(config)  # raises if Optuna's values are not valid together
        if self.sweep.optuna:
            write_json(self._optuna_directory / f"{compute_hash(config)[:12]}.json", config)
        for trial in trials:
            for point in trial.points:  # ASHA counts reports, so a resumed trial repeats them
                report(point[self.metric])
            try:
                if not trial.is_complete:
                    self.run_trial(trial, worker_group, lambda: report(self._compute_score(trials)))
            except WsodError as error:  # a retry would not help
                trial.update_record(status="failed", error=str(error))
                report(-1)
                return

    def _record_end(
        self, advance: Callable[[int], None], config: Config, error: str | None
    ) -> None:
        advance(1)
        with suppress(WsodError):  # Optuna's values are not valid together
            for trial in self.open_trials(config):
                if trial.status in ("waiting", "running"):
                    trial.update_record(status="failed" if error else "stopped", error=error)
                if trial.status == "failed":
                    log_notice(f"note: the trial '{trial.name}' failed: {trial.error}")
