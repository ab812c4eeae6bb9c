"""Running a sweep's trials on Ray Tune."""

import gc
import logging
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from upath import UPath

from wsod.config.sweep import Range, Sweep
from wsod.runtime.capacity import ResourceAllocation, allocate_resources
from wsod.runtime.limits import MAX_RETRIES, limit_threads
from wsod.runtime.workers import get_storage_options, run_workers
from wsod.structures.executor import WorkerGroup

type Config = dict[str, Any]
# Of a worker's resources: what a trial with several workers keeps for its own process.
DRIVER_FRACTION = 0.1


class _TrialEndCallback(tune.Callback):
    def __init__(self, on_end: Callable[[Config, str | None], None]) -> None:
        self.on_end = on_end

    def __reduce__(self) -> tuple[type, tuple]:
        return tune.Callback, ()  # Tune saves its callbacks, but is never asked to restore them

    def on_trial_complete(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        self.on_end(trial.config, None)

    def on_trial_error(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        self.on_end(trial.config, str(trial.get_error()).strip().splitlines()[-1])


def _create_optuna_search(sweep: Sweep, known_scores: Sequence[tuple[Config, float]]) -> Any:
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
    from ray.tune.search.optuna import OptunaSearch

    def create_distribution(domain: Any) -> Any:
        if not isinstance(domain, Range):  # by index, since a choice may be a list
            return CategoricalDistribution(range(len(domain)))
        distribution: Any = IntDistribution if domain.is_integer else FloatDistribution
        return distribution(domain.low, domain.high, log=domain.log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {key: create_distribution(domain) for key, domain in sweep.optuna.items()}
    search = OptunaSearch(space, metric="score", mode="max", seed=len(known_scores))
    for config, score in known_scores:
        search.add_evaluated_point(config, score)
    return search


def run_trials(
    sweep: Sweep,
    run_trial: Callable[[Config, WorkerGroup | None, Callable[[float], None]], None],
    on_end: Callable[[Config, str | None], None],
    directory: UPath,
    configs: list[Config],
    known_scores: Sequence[tuple[Config, float]] = (),
) -> None:
    """Run ``configs``. Optuna fills in empty ones, having been told the ``known_scores``."""
    is_search = not configs[0]
    capacity = allocate_resources(
        gpu=True,
        max_workers=len(configs) * sweep.workers,
        workers_per_gpu=sweep.trials_per_gpu if sweep.workers == 1 else 1,
    )
    if sweep.workers > capacity.workers:
        capacity = allocate_resources(sweep.workers, gpu=True)

    # A trial and its workers together fit in the workers' resources, so they never deadlock.
    workers, driver = (
        ResourceAllocation(sweep.workers, round(capacity.cpus * share, 3), capacity.gpus * share)
        for share in (1 - DRIVER_FRACTION, DRIVER_FRACTION)
    )
    worker_group = partial(run_workers, workers) if sweep.workers > 1 else None

    def run_trainable(config: Config) -> None:
        gc.collect()  # the process is reused, and the last trial's stores hold cyclic row caches
        limit_threads(capacity.cpus)
        run_trial(config, worker_group, lambda score: tune.report({"score": score}))

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    report_count = sweep.evaluation_count * (len(sweep.trial_seeds) if sweep.optuna else 1)
    tune.Tuner(
        tune.with_resources(run_trainable, (driver if worker_group else capacity).resources),
        param_space={} if is_search else tune.grid_search(configs),
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            search_alg=_create_optuna_search(sweep, known_scores) if is_search else None,
            scheduler=ASHAScheduler(max_t=report_count + 1, reduction_factor=2)
            if sweep.asha
            else None,
            num_samples=len(configs) if is_search else 1,
            max_concurrent_trials=max(capacity.workers // sweep.workers, 1),
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=f"tune-{uuid.uuid4().hex[:12]}",
            verbose=0,
            callbacks=[_TrialEndCallback(on_end)],
            failure_config=tune.FailureConfig(max_failures=MAX_RETRIES),
            **get_storage_options(directory),
        ),
    ).fit()
