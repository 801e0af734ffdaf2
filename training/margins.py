"""Logit rules: what becomes of the cosines before the softmax, with the derivatives."""

import math
from typing import NamedTuple

import numpy as np

from facemill.engines.arrays import Array, Arrays
from facemill.training.state import State

EDGE = 1 - 1e-6  # cosines stop short of 1 and -1, where the angle's derivative is infinite


class Changed(NamedTuple):
    values: Array
    slopes: Array  # by the cosines


class LogitRule:
    """The head multiplies what it gives by the scale. Every rank calls it with the whole batch's numbers."""

    version = 1
    upper_bound = 1.0  # of what `negatives` gives; the head needs it to keep its exponentials finite
    changes_negatives = False
    reads_targets = False  # `negatives` needs the targets, which costs one more exchange between the ranks

    def __init__(self, arrays: Arrays, statistics: int = 0) -> None:
        """A rule may keep so many running `statistics`. They are saved, and a skipped step leaves them."""
        self.arrays = arrays
        self.kept: Array = arrays.zeros(max(1, statistics))
        self.running = self.kept
        self._has_statistics = statistics > 0

    def targets(self, cosines: Array, norms: Array, strength: float) -> Changed:
        """For each image's cosine to its own class. `strength` scales the margin, from none at 0 to all at 1."""
        raise NotImplementedError

    def negatives(self, cosines: Array, targets: Array | None) -> Changed:
        """For a tile of classes x images. `targets` has the values of `targets` in one row, if it `reads_targets`."""
        raise NotImplementedError

    def settle(self, skip: Array) -> None:
        """End a step. If `skip`, forget what it measured."""
        if self._has_statistics:
            skipped = self.arrays.concat([skip] * len(self.kept)) > 0
            self.kept = self.running = self.arrays.math.where(skipped, self.kept, self.running)

    def state(self) -> State:
        return State(self.arrays.numpy(self.kept).tolist() if self._has_statistics else [])

    def restore(self, state: State) -> None:
        if self._has_statistics:
            self.kept = self.running = self.arrays.array(np.array(state.data))


class Margin(LogitRule):
    """cos(m1 * theta + m2) - m3."""

    def __init__(self, arrays: Arrays, m1: float, m2: float, m3: float, statistics: int = 0) -> None:
        super().__init__(arrays, statistics)
        self.m1, self.m2, self.m3 = m1, m2, m3

    def _additive(self, norms: Array) -> tuple[Array | float, Array | float]:
        return self.m2, self.m3

    def targets(self, cosines: Array, norms: Array, strength: float) -> Changed:
        ops = self.arrays.math
        m2, m3 = self._additive(norms)
        m1 = 1 + (self.m1 - 1) * strength
        theta = ops.arccos(ops.clip(cosines, -EDGE, EDGE))
        angle = m1 * theta + m2 * strength
        # Past pi (and below 0) the cosine would turn back. Each half wave is joined on to the last, so it falls on.
        waves = ops.floor(angle / math.pi)
        within = angle - waves * math.pi
        return Changed(ops.cos(within) - 2 * waves - m3 * strength, m1 * ops.sin(within) / ops.sin(theta))


class AdaFace(Margin):
    """Margins that follow each embedding's norm, a stand-in for the quality of its image (Kim et al., 2022).

    Its statistics are the batches seen, and the mean and deviation of the norm.
    """

    MOMENTUM = 0.01

    def __init__(self, arrays: Arrays, m1: float, m: float, h: float) -> None:
        super().__init__(arrays, m1, 0, 0, statistics=3)
        self.m, self.h = m, h

    def _additive(self, norms: Array) -> tuple[Array, Array]:
        ops, count = self.arrays.math, len(norms)
        mean = norms.sum().reshape(1) / count
        deviation = ops.sqrt(self.arrays.square_sum(norms - mean) / max(count - 1, 1))
        batches, statistics = self.running[:1] + 1, self.running[1:]
        weight = ops.clip(1 / batches, self.MOMENTUM, 1)  # a plain mean at first, so no guess has to be forgotten
        statistics = statistics + weight * (self.arrays.concat([mean, deviation]) - statistics)
        self.running = self.arrays.concat([batches, statistics])
        quality = ops.clip(self.h * (norms - statistics[:1]) / (statistics[1:] + 1e-3), -1, 1)
        return -self.m * quality, self.m * quality + self.m


class CurricularFace(Margin):
    """A negative c above the margined target becomes c (t + c) (Huang et al., 2020).

    Its one statistic, t, follows the mean target cosine, so hard negatives count for more as the network learns.
    """

    MOMENTUM = 0.01
    upper_bound = 2.0
    changes_negatives = reads_targets = True

    def __init__(self, arrays: Arrays, m1: float, m2: float, m3: float) -> None:
        super().__init__(arrays, m1, m2, m3, statistics=1)

    def targets(self, cosines: Array, norms: Array, strength: float) -> Changed:
        mean = cosines.sum().reshape(1) / len(cosines)
        self.running = self.running + self.MOMENTUM * (mean - self.running)
        return super().targets(cosines, norms, strength)

    def negatives(self, cosines: Array, targets: Array | None) -> Changed:
        hard = self.arrays.as_numbers(cosines > targets)
        gain = hard * (cosines + (self.running - 1).reshape(1, 1))  # t + c - 1 where hard, and else 0
        return Changed(cosines + cosines * gain, 1 + gain + hard * cosines)


class Filtered(LogitRule):
    """Another rule, with each negative above a threshold set to 0 (An et al., 2022): it is likely the same person."""

    changes_negatives = True

    def __init__(self, inner: LogitRule, threshold: float) -> None:
        super().__init__(inner.arrays)
        self.inner, self.threshold = inner, threshold
        self.upper_bound, self.reads_targets = inner.upper_bound, inner.reads_targets

    def targets(self, cosines: Array, norms: Array, strength: float) -> Changed:
        return self.inner.targets(cosines, norms, strength)

    def negatives(self, cosines: Array, targets: Array | None) -> Changed:
        kept = self.arrays.as_numbers(cosines <= self.threshold)
        if not self.inner.changes_negatives:
            return Changed(cosines * kept, kept)
        values, slopes = self.inner.negatives(cosines, targets)
        return Changed(values * kept, slopes * kept)

    def settle(self, skip: Array) -> None:
        self.inner.settle(skip)

    def state(self) -> State:
        return self.inner.state()

    def restore(self, state: State) -> None:
        self.inner.restore(state)
