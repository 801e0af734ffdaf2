"""What a step minimises."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from facemill.engines.arrays import Array, Update


@dataclass(frozen=True)
class Step:
    """What all objectives may know of a step."""

    labels: np.ndarray  # passes x global batch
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

    def abstain(self, step: Step) -> None:
        """After an error: send NaN in the exchanges with the other ranks that are left of the step."""

    def update(self, update: Update) -> None:
        """Move its own parameters, if it has any."""
