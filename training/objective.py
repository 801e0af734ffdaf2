"""What a step minimises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from facemill.engines.arrays import Array, Arrays, Update
from facemill.engines.base import Staged

Collective = Callable[[Array], Array]
Plan = list[tuple[Collective, tuple[int, ...]]]  # exchanges in their order, each with the shape that it sends


@dataclass(frozen=True)
class Step:
    """What all objectives may know of a step."""

    labels: np.ndarray  # passes x global batch
    images: Sequence[Staged] = ()  # this rank's, for each pass
    rows: np.ndarray | None = None  # this rank's sampled classes, or None for all
    strength: float = 1.0  # of the margin, from none at 0


class Objective(Protocol):
    """For each step: `begin`, `differentiate` once a pass, then `update`. The step adds the objectives up."""

    @property
    def figures(self) -> tuple[str, ...]:
        """The names of what it measures, with `loss` among them. Figures of one name add up."""

    def begin(self, step: Step) -> None: ...

    def differentiate(self, embeddings: Array, index: int) -> tuple[Array, dict[str, Array]]:
        """For pass `index`: the gradient of the step's mean loss by this rank's embeddings, and the figures.

        Each figure is an array of one number, the same on every rank, and this pass's share of the step's mean.
        """

    def abstain(self, step: Step, index: int) -> None:
        """After an error: send NaN in the exchanges with the other ranks that are left of pass `index`."""

    def update(self, update: Update) -> None:
        """Move its own parameters, if it has any."""


class Exchanges:
    """An objective's collectives in a step. They are counted, so that a rank that fails can make up the rest."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._made = arrays, 0

    def __call__(self, collective: Collective, array: Array) -> Array:
        self._made += 1
        return collective(array)

    def make_up(self, each_pass: Plan, index: int) -> None:
        """Send NaN up to the end of pass `index`."""
        for collective, shape in (each_pass * (index + 1))[self._made :]:
            self(collective, self._arrays.zeros(*shape) + np.nan)

    def end_step(self) -> None:
        self._made = 0
