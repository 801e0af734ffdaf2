"""A user's margin: a plain function of cosines, written with NumPy or PyTorch.

It is a function of one number from -1 to 1, so it is called once, on the host, for a fine table of angles. The table
gives its derivative too, and runs on any engine and device.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from facemill.engines.arrays import Array, Arrays
from facemill.errors import FacemillError
from facemill.training.margins import EDGE, Changed, LogitRule

CELLS = 1 << 13  # of the angle from 0 to pi. The table errs by under 1e-7 where the function is smooth.
WIDTH = math.pi / CELLS


def _call(function: Callable[[Any], Any], cosines: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            return np.asarray(function(cosines.copy()), np.float64)
    except (TypeError, AttributeError):
        if "torch" not in sys.modules:
            raise
    return np.asarray(function(sys.modules["torch"].tensor(cosines)), np.float64)


def tabulate(function: Callable[[Any], Any], name: str) -> np.ndarray:
    """The function's values at the edges of the cells."""
    cosines = np.cos(np.linspace(0, math.pi, CELLS + 1))
    some = np.random.default_rng(0).integers(len(cosines), size=CELLS // 8) // 2
    try:
        values, again = _call(function, cosines), _call(function, cosines[some])
    except Exception as error:
        raise FacemillError(f"the margin {name} fails on an array of cosines: {error!r}") from error
    if values.shape != cosines.shape:
        raise FacemillError(f"the margin {name} must return one number for each cosine, not the shape {values.shape}")
    if not np.isfinite(values).all():
        raise FacemillError(f"the margin {name} is not finite at the cosine {cosines[~np.isfinite(values)][0]:.4g}")
    if again.shape != some.shape or not np.allclose(again, values[some], rtol=0, atol=1e-6):
        raise FacemillError(
            f"the margin {name} gives other values for the same cosines. It must depend on each cosine alone: not on "
            "chance, on earlier calls or on the rest of the batch."
        )
    if values[0] <= values[-1]:
        raise FacemillError(f"the margin {name} must rise with the cosine, but it is no higher at 1 than at -1")
    if np.abs(values).max() > 8:
        raise FacemillError(f"the margin {name} reaches {np.abs(values).max():.3g}. Leave the scale to --scale.")
    return values


def _slopes(values: np.ndarray) -> np.ndarray:
    """By the angle, at the edges of the cells. A median of three cells passes over a jump, as autograd would."""
    of_cells = np.pad(np.diff(values) / WIDTH, 2, "reflect", reflect_type="odd")
    smooth = np.median([of_cells[:-2], of_cells[1:-1], of_cells[2:]], axis=0)
    return (smooth[:-1] + smooth[1:]) / 2


class OwnMargin(LogitRule):
    def __init__(self, arrays: Arrays, values: np.ndarray) -> None:
        super().__init__(arrays)
        slopes = _slopes(values)
        self.table = arrays.array(np.stack([values[:-1], np.diff(values), slopes[:-1], np.diff(slopes)], axis=1))

    def targets(self, cosines: Array, norms: Array, strength: float) -> Changed:
        ops = self.arrays.math
        theta = ops.arccos(ops.clip(cosines, -EDGE, EDGE))
        cells = ops.floor(theta / WIDTH)
        rows, within = self.arrays.look_up(self.table, cells), theta / WIDTH - cells
        values, by_angle = rows[:, 0] + within * rows[:, 1], rows[:, 2] + within * rows[:, 3]
        return Changed(cosines + strength * (values - cosines), 1 + strength * (-by_angle / ops.sin(theta) - 1))
