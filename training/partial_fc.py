"""Partial FC: a margin softmax whose classes are sharded over the ranks and sampled at each step.

For an image with the unit embedding u and the class y, centres w_j, the scale s and the margin f:

    c_j = u . w_j / |w_j|                       the cosines
    e_j = exp(s c_j - b), for j other than y    the exponentials; b is a constant that keeps them finite
    N = sum of e_j,   t = s f(c_y) - b          the negatives' sum, and the target's logit
    Z = N + exp(t),   L = log Z - t             the loss

    dL/dc_j = s e_j / Z        dL/dc_y = -s f'(c_y) N / Z

A gradient g of a unit vector v / |v| is (g - v (v . g) / |v|^2) / |v| of the vector itself.

Cosines are bounded, so no pass for the largest logit is needed, and the classes can be worked through in tiles. The
target is taken out of the tiles and treated apart, so no one-hot matrix is ever made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from facemill.engines.arrays import Array, Arrays, Update
from facemill.engines.world import World
from facemill.training.centres import VELOCITY, WEIGHT, Centres, Selection
from facemill.training.margins import Margin

LARGEST_EXPONENT = 64.0  # exp(64), summed over a billion classes, is still finite in float32
TINY = 1e-20  # under a square root, so that a zero vector has a finite inverse length


class Figures(NamedTuple):
    """What a pass measured. Each is an array of one number, and a share of the mean over the whole step."""

    loss: Array
    loss_without_margin: Array
    accuracy: Array
    spread: Array  # the unit embeddings' mean squared distance from their mean: 0 if they are all the same


class Targets(NamedTuple):
    """For each image of the global batch: the place of its class in a tile, and 1 if the class is in that tile."""

    rows: Array
    columns: Array
    here: Array


class Exponentials(NamedTuple):
    """What a tile keeps between the forward and the backward pass."""

    values: Array  # e_j, as classes x images; 0 at the targets
    inverse_lengths: Array  # 1 / |w_j|
    targets: Targets


class Sums(NamedTuple):
    """For each image, over some of the classes."""

    negatives: Array  # N
    largest: Array  # the largest e_j
    target_cosines: Array  # c_y, or 0 if y is not among these classes


class Softmax(NamedTuple):
    """For each image, what the tiles' gradients are made of. Both leave out the factor s."""

    inverse_totals: Array  # 1 / Z
    of_target: Array  # -f'(c_y) N / Z


@dataclass
class Tile:
    rows: np.ndarray  # of this rank's centres
    selection: Selection
    centres: Array
    kept: Exponentials | None = None
    gradient: Array = None


def _shift(scale: float) -> float:
    return max(0.0, scale - LARGEST_EXPONENT)


def _forward(ops: Arrays, centres: Array, unit: Array, targets: Targets, scale: float) -> tuple[Exponentials, Sums]:
    rows, columns, here = targets
    inverse_lengths = 1 / ops.math.sqrt(ops.row_dot(centres, centres) + TINY)
    logits = ops.matmul(centres, unit, transpose_b=True)
    logits *= (inverse_lengths * scale).reshape(-1, 1)
    if _shift(scale):
        logits -= _shift(scale)
    values = ops.exp_in_place(logits)
    values[rows, columns] = values[rows, columns] * (1 - here)
    target_cosines = ops.row_dot(ops.take(centres, rows), unit) * ops.take(inverse_lengths, rows) * here
    return Exponentials(values, inverse_lengths, targets), Sums(values.sum(0), ops.column_max(values), target_cosines)


def _backward(ops: Arrays, centres: Array, unit: Array, kept: Exponentials, softmax: Softmax) -> tuple[Array, Array]:
    """The gradients of the unit embeddings, without the factor s, and of the centres, with any factor in `unit`."""
    of_cosines, inverse_lengths, (rows, columns, here) = kept  # the exponentials are overwritten
    of_cosines *= softmax.inverse_totals.reshape(1, -1)
    of_cosines[rows, columns] = of_cosines[rows, columns] + softmax.of_target * here
    of_cosines *= inverse_lengths.reshape(-1, 1)
    of_centres = ops.matmul(of_cosines, unit)
    of_centres -= centres * (ops.row_dot(centres, of_centres) * inverse_lengths * inverse_lengths).reshape(-1, 1)
    return ops.matmul(of_cosines, centres, transpose_a=True), of_centres


def _log_add_exp(ops: Arrays, a: Array, b: Array) -> Array:
    top = ops.math.maximum(a, b)
    return top + ops.math.log(ops.math.exp(a - top) + ops.math.exp(b - top))


def _softmax(ops: Arrays, sums: Sums, margined: Array, slope: Array, scale: float) -> tuple[Softmax, list[Array]]:
    """From the sums over all ranks, f(c_y) and f'(c_y). Also each image's two losses, and 1 for a right class."""
    target, plain_target = scale * margined - _shift(scale), scale * sums.target_cosines - _shift(scale)
    log_negatives = ops.math.log(sums.negatives + 1e-37)
    log_totals = _log_add_exp(ops, target, log_negatives)
    softmax = Softmax(ops.math.exp(-log_totals), -ops.math.exp(log_negatives - log_totals) * slope)
    plain_losses = _log_add_exp(ops, plain_target, log_negatives) - plain_target
    right = ops.as_numbers(ops.math.exp(plain_target) > sums.largest)
    return softmax, [log_totals - target, plain_losses, right]


class PartialFC:
    """For each step: `begin`, `differentiate` once a pass, then `update`."""

    def __init__(self, centres: Centres, margin: Margin, scale: float, world: World) -> None:
        self.centres, self.margin, self.scale, self.world = centres, margin, scale, world
        self.arrays = centres.arrays
        self._forward, self._backward = self.arrays.fuse(_forward), self.arrays.fuse(_backward)
        self._softmax = self.arrays.fuse(_softmax)
        self.tiles: list[Tile] = []
        self._exchanges = 0  # with the other ranks, so far in this step

    def _exchange(self, collective: Callable[[Array], Array], array: Array) -> Array:
        self._exchanges += 1
        return collective(array)

    def abstain(self, passes: int, batch: int) -> None:
        """After an error: send NaN in the exchanges that are left of a step of `passes` global batches."""
        world, size = self.world, self.centres.size
        each_pass = [
            (world.all_gather, (batch // world.size, size)),
            (world.all_gather, (1, len(Sums._fields) * batch)),
            (world.reduce_scatter, (batch, size)),
        ]
        self.tiles = []
        for collective, shape in (each_pass * passes)[self._exchanges :]:
            self._exchange(collective, self.arrays.zeros(*shape) + np.nan)

    def begin(self, labels: np.ndarray, rows: np.ndarray | None) -> None:
        """Fetch the sampled `rows`, or all if None. `labels` is passes x global batch: all passes share one sample."""
        self.labels = labels.astype(np.int64) - self.centres.owned.start
        most = max(256, self.arrays.tile_elements // max(labels.shape[1], self.centres.size))

        def tile(part: tuple[np.ndarray, Selection]) -> Tile:
            return Tile(part[0], part[1], self.centres.fetch(WEIGHT, part[1]))

        self.tiles = list(self.arrays.map(tile, self.centres.select(rows, most)))

    def _sum_over_classes(self, unit: Array, labels: np.ndarray) -> Sums:
        """The forward pass of every tile, and one exchange between the ranks."""
        ops = self.arrays
        columns = ops.array(np.arange(len(labels)))

        def forward(tile: Tile) -> Sums:
            rows = np.minimum(np.searchsorted(tile.rows, labels), len(tile.rows) - 1)
            targets = Targets(ops.array(rows), columns, ops.array((tile.rows[rows] == labels).astype(np.float32)))
            tile.kept, sums = self._forward(ops, tile.centres, unit, targets, self.scale)
            return sums

        negatives = largest = cosines = ops.zeros(len(labels))
        for sums in ops.map(forward, self.tiles):
            negatives, cosines = negatives + sums.negatives, cosines + sums.target_cosines
            largest = ops.math.maximum(largest, sums.largest)
        everyone = self._exchange(self.world.all_gather, ops.concat([negatives, largest, cosines]).reshape(1, -1))
        added, highest = everyone.sum(0).reshape(3, -1), ops.column_max(everyone).reshape(3, -1)
        return Sums(negatives=added[0], largest=highest[1], target_cosines=added[2])

    def _gradient_of_unit(self, unit: Array, softmax: Softmax, factor: float) -> Array:
        """The backward pass of every tile. The centres' gradients stay in the tiles, times `factor`."""
        scaled_unit = unit * factor

        def backward(tile: Tile) -> Array:
            of_unit, of_centres = self._backward(self.arrays, tile.centres, scaled_unit, tile.kept, softmax)
            tile.kept = None
            tile.gradient = of_centres if tile.gradient is None else tile.gradient + of_centres
            return of_unit

        total = self.arrays.zeros(*unit.shape)
        for of_unit in self.arrays.map(backward, self.tiles):
            total += of_unit
        return total

    def differentiate(self, embeddings: Array, index: int, strength: float = 1.0) -> tuple[Array, Figures]:
        """For pass `index`: the gradient of the step's mean loss by this rank's embeddings, and the pass's figures.

        `strength` scales the margin.
        """
        ops, images = self.arrays, self.labels.size
        embeddings = self._exchange(self.world.all_gather, embeddings)
        norms = ops.math.sqrt(ops.row_dot(embeddings, embeddings) + TINY)
        unit = embeddings / norms.reshape(-1, 1)
        sums = self._sum_over_classes(unit, self.labels[index])
        margined, slope = self.margin(sums.target_cosines, norms, strength)
        softmax, measured = self._softmax(ops, sums, margined, slope, self.scale)

        factor = self.scale / images
        of_unit = self._gradient_of_unit(unit, softmax, factor)
        gradient = (of_unit - unit * ops.row_dot(of_unit, unit).reshape(-1, 1)) * (factor / norms).reshape(-1, 1)
        offsets = unit - unit.mean(0).reshape(1, -1)
        figures = (each.sum().reshape(1) / images for each in (*measured, offsets * offsets))
        return self._exchange(self.world.reduce_scatter, gradient), Figures(*figures)

    def update(self, update: Update) -> None:
        """Move the sampled centres. The others, and their momentum, are not touched."""

        def move(tile: Tile) -> None:
            velocity = self.centres.fetch(VELOCITY, tile.selection)
            self.arrays.sgd(tile.centres, velocity, tile.gradient, update)
            self.centres.store(WEIGHT, tile.selection, tile.centres)
            self.centres.store(VELOCITY, tile.selection, velocity)
            tile.centres = tile.gradient = None

        list(self.arrays.map(move, self.tiles))
        self.margin.settle(update.skip)
        self._exchanges = 0
