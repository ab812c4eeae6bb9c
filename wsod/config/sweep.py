"""A sweep file, and the variants that it specifies."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from wsod.config.recipes import DEFAULTS, flatten_settings, format_override, resolve_settings
from wsod.config.settings import Settings, StrictModel
from wsod.errors import WsodError, raise_input_errors

MAX_TRIALS = 10_000


class Range(StrictModel):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log")
        return self

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


def _validate_domain(value: Any) -> Any:
    if isinstance(value, dict):
        return Range.model_validate(value)
    if not (isinstance(value, list) and value):
        raise ValueError("give a list of choices, or low and high")
    return value


def _sample_domain(domain: Range | list[Any], rng: np.random.Generator) -> Any:
    if isinstance(domain, list):
        return domain[rng.integers(len(domain))]
    bounds = domain.low, domain.high + domain.is_integer
    value = math.exp(rng.uniform(*np.log(bounds))) if domain.log else rng.uniform(*bounds)
    return int(value) if domain.is_integer else float(f"{value:.4g}")


Domain = Annotated[Any, AfterValidator(_validate_domain)]  # a list of choices, or a Range


class Variant(NamedTuple):
    """A point of the search space. It has one trial per seed."""

    name: str
    overrides: dict[str, Any]


class JobInputs(StrictModel):
    """The keys of every job file."""

    data: str
    recipe: str | None = None
    settings: dict[str, Any] = {}


class Sweep(JobInputs):
    rows: dict[str, dict[str, Any] | None] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    random: dict[str, Domain] = {}
    optuna: dict[str, Domain] = {}
    samples: PositiveInt = 16
    seeds: list[NonNegativeInt] = []
    metric: Literal["map_50", "corloc", "region_map", "tag_map"] | None = None
    points: int | None = Field(default=None, ge=1, le=100)
    asha: bool = False
    workers: PositiveInt = 1
    trials_per_gpu: PositiveInt = 4
    published: dict[str, dict[Literal["map_50", "corloc"], float]] = {}

    @model_validator(mode="after")
    def check_search_space(self) -> Self:
        if not (self.rows or self.grid or self.random or self.optuna):
            raise ValueError("a sweep needs rows, grid, random or optuna")
        if self.optuna and (self.rows or self.grid or self.random):
            raise ValueError("optuna cannot be combined with rows, grid or random")
        if unknown := self.published.keys() - self.rows.keys():
            raise ValueError(f"published: there is no row '{min(unknown)}'")
        if self.asha and self.points == 1:
            raise ValueError("points: asha needs at least 2")
        sizes = [len(self.rows) or 1, *map(len, self.grid.values()), len(self.trial_seeds)]
        if math.prod(sizes) * (self.samples if self.random or self.optuna else 1) > MAX_TRIALS:
            raise ValueError(f"a sweep may have at most {MAX_TRIALS} trials")
        return self

    @property
    def evaluation_count(self) -> int:
        return self.points or (4 if self.asha else 1)

    @property
    def trial_seeds(self) -> list[int | None]:
        """None stands for the seed in the settings."""
        return [*self.seeds] or [None]

    def generate_variants(self) -> Iterator[Variant]:
        """Yield the product of the rows, the grid and the random samples.

        For Optuna, yield each choice and each bound alone, which suffices to validate them.
        """
        for key, domain in self.optuna.items():
            for value in domain if isinstance(domain, list) else (domain.low, domain.high):
                yield Variant(key, {key: value})
        rng = np.random.default_rng(0)
        samples = [
            {key: _sample_domain(domain, rng) for key, domain in self.random.items()}
            for _ in range(self.samples if self.random else not self.optuna)
        ]
        for (name, row), values, sample in itertools.product(
            (self.rows or {"": {}}).items(), itertools.product(*self.grid.values()), samples
        ):
            point = dict(zip(self.grid, values, strict=True)) | sample
            yield Variant(
                f"{name} {format_variant(point)}".strip(), flatten_settings(row or {}) | point
            )

    def resolve_trial_settings(self, overrides: Mapping[str, Any]) -> Settings:
        """If some row sets ``trunk.cells``, the others keep its default even for small objects."""
        sets_cells = any("trunk.cells" in flatten_settings(row or {}) for row in self.rows.values())
        fixed = {"trunk.cells": DEFAULTS["trunk.cells"]} if sets_cells else {}
        return resolve_settings(self.recipe, fixed | self.settings | dict(overrides))

    def check_variants(self, file: object) -> None:
        """Refuse a key or value that some trial would fail on."""
        problems: dict[str, str] = {}
        for name, overrides in self.generate_variants():
            try:
                self.resolve_trial_settings(overrides)
                if keys := overrides.keys() & {"data.train_split", "data.test_split"}:
                    raise WsodError(f"{min(keys)} cannot vary: trials must share their splits")
            except WsodError as error:
                problems.setdefault(str(error), f"{file}, trial '{name}': {error}")
        raise_input_errors(list(problems.values()))


def format_variant(overrides: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={format_override(value)}"
        for key, value in overrides.items()
    )
