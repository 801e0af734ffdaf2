"""Partial FC: a margin softmax whose classes are sharded over the ranks and sampled at each step.

This file has the order of the work and the exchanges between the ranks. `tiles.py` has the arithmetic, and
docs/partial-fc.md its derivation.
"""

from dataclasses import dataclass

import numpy as np

from facemill.engines.arrays import Array, Update
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.training import tiles
from facemill.training.centres import WEIGHT, Centres, Selection
from facemill.training.margins import Changed, LogitRule
from facemill.training.objective import Exchanges, Plan, Step
from facemill.training.optimizers import Optimizer
from facemill.training.tiles import Kept, Softmax, Sums, Targets

LARGEST_LOGIT = 2 * tiles.LARGEST_EXPONENT  # beyond it, the shift would round ordinary exponentials to zero


@dataclass
class Tile:
    rows: np.ndarray  # of this rank's classes
    selection: Selection
    centres: Array  # a row for each class, with its sub-centres side by side
    kept: Kept | None = None
    gradient: Array | None = None


class PartialFC:
    """An Objective. `spread` is the unit embeddings' mean squared distance from their mean: 0 if all are the same."""

    figures = ("loss", "loss_without_margin", "accuracy", "spread")

    def __init__(self, centres: Centres, rule: LogitRule, scale: float, optimizer: Optimizer, world: World) -> None:
        if scale * rule.upper_bound > LARGEST_LOGIT:
            raise FacemillError(f"with this loss, --scale must be at most {LARGEST_LOGIT / rule.upper_bound:g}")
        self.centres, self.rule, self.scale, self.optimizer, self.world = centres, rule, scale, optimizer, world
        self.arrays = centres.arrays
        self._forward, self._backward = self.arrays.fuse(tiles.forward), self.arrays.fuse(tiles.backward)
        self._softmax = self.arrays.fuse(tiles.softmax)
        self.tiles: list[Tile] = []
        self._exchange = Exchanges(self.arrays)

    def abstain(self, step: Step, index: int) -> None:
        world, size, batch = self.world, self.centres.size, step.labels.shape[1]
        each_pass: Plan = [(world.all_gather, (batch // world.size, size))]
        if self.rule.reads_targets:
            each_pass.append((world.all_gather, (1, batch)))
        each_pass += [(world.all_gather, (1, len(Sums._fields) * batch)), (world.reduce_scatter, (batch, size))]
        self.tiles = []
        self._exchange.make_up(each_pass, index)

    def begin(self, step: Step) -> None:
        """Fetch the sampled classes. All passes share one sample."""
        self.labels, self.strength = step.labels.astype(np.int64) - self.centres.owned.start, step.strength
        temporaries = self.centres.per_class + (3 if self.rule.changes_negatives else 0)
        most = max(256, self.arrays.tile_elements // temporaries // max(step.labels.shape[1], self.centres.size))

        def tile(part: tuple[np.ndarray, Selection]) -> Tile:
            return Tile(part[0], part[1], self.centres.fetch(WEIGHT, part[1]))

        self.tiles = list(self.arrays.map(tile, self.centres.select(step.rows, most)))

    def _locate(self, labels: np.ndarray) -> list[tuple[Tile, Targets]]:
        ops, located = self.arrays, []
        columns = ops.array(np.arange(len(labels)))
        for tile in self.tiles:
            rows = np.minimum(np.searchsorted(tile.rows, labels), len(tile.rows) - 1)
            here = (tile.rows[rows] == labels).astype(np.float32)
            located.append((tile, Targets(ops.array(rows), columns, ops.array(here))))
        return located

    def _gather_target_cosines(self, unit: Array, located: list[tuple[Tile, Targets]]) -> Array:
        cosines = self.arrays.zeros(len(unit))
        for tile, targets in located:
            cosines += tiles.target_cosines(self.arrays, self.centres.split(tile.centres), unit, targets).values
        return self._exchange(self.world.all_gather, cosines.reshape(1, -1)).sum(0)

    def _sum_over_classes(self, unit: Array, located: list[tuple[Tile, Targets]], margined: Array | None) -> Sums:
        """The forward pass of every tile, and one exchange between the ranks."""
        ops = self.arrays

        def forward(pair: tuple[Tile, Targets]) -> Sums:
            tile, targets = pair
            centres = self.centres.split(tile.centres)
            tile.kept, sums = self._forward(ops, self.rule, centres, unit, targets, margined, self.scale)
            return sums

        added, largest = ops.zeros(3 * len(unit)), ops.zeros(len(unit))
        for sums in ops.map(forward, located):
            added += ops.concat([sums.negatives, sums.plain_negatives, sums.target_cosines])
            largest = ops.math.maximum(largest, sums.largest)
        everyone = self._exchange(self.world.all_gather, ops.concat([added, largest]).reshape(1, -1))
        totals, highest = everyone.sum(0).reshape(4, -1), ops.column_max(everyone).reshape(4, -1)
        return Sums(negatives=totals[0], plain_negatives=totals[1], target_cosines=totals[2], largest=highest[3])

    def _apply_rule(self, unit: Array, norms: Array, labels: np.ndarray) -> tuple[Sums, Changed]:
        """The target cosines travel with the sums, unless the negatives depend on them."""
        located = self._locate(labels)
        if self.rule.reads_targets:
            margined = self.rule.targets(self._gather_target_cosines(unit, located), norms, self.strength)
            return self._sum_over_classes(unit, located, margined.values.reshape(1, -1)), margined
        sums = self._sum_over_classes(unit, located, None)
        return sums, self.rule.targets(sums.target_cosines, norms, self.strength)

    def _gradient_of_unit(self, unit: Array, softmax: Softmax, factor: float) -> Array:
        """The backward pass of every tile. The centres' gradients stay in the tiles, times `factor`."""
        scaled_unit = unit * factor

        def backward(tile: Tile) -> Array:
            kept, tile.kept = tile.kept, None
            assert kept is not None
            centres = self.centres.split(tile.centres)
            of_unit, of_centres = self._backward(self.arrays, centres, scaled_unit, kept, softmax)
            tile.gradient = of_centres if tile.gradient is None else tile.gradient + of_centres
            return of_unit

        total = self.arrays.zeros(*unit.shape)
        for of_unit in self.arrays.map(backward, self.tiles):
            total += of_unit
        return total

    def differentiate(self, embeddings: Array, index: int) -> tuple[Array, dict[str, Array]]:
        ops, images = self.arrays, self.labels.size
        embeddings = self._exchange(self.world.all_gather, embeddings)
        norms = ops.math.sqrt(ops.row_dot(embeddings, embeddings) + tiles.TINY)
        unit = embeddings / norms.reshape(-1, 1)
        sums, margined = self._apply_rule(unit, norms, self.labels[index])
        softmax, measured = self._softmax(ops, sums, margined, self.scale, self.rule.upper_bound)

        factor = self.scale / images
        of_unit = self._gradient_of_unit(unit, softmax, factor)
        gradient = (of_unit - unit * ops.row_dot(of_unit, unit).reshape(-1, 1)) * (factor / norms).reshape(-1, 1)
        offsets = unit - unit.mean(0).reshape(1, -1)
        shares = (each.sum().reshape(1) / images for each in (*measured, offsets * offsets))
        return self._exchange(self.world.reduce_scatter, gradient), dict(zip(self.figures, shares, strict=True))

    def update(self, update: Update) -> None:
        """Move the sampled centres. The others, and their slots, are not touched."""

        def move(tile: Tile) -> None:
            assert tile.gradient is not None
            slots = {name: self.centres.fetch(name, tile.selection) for name in self.optimizer.slots}
            self.optimizer.apply(self.arrays, tile.centres, tile.gradient, slots, update)
            for kind, values in (slots | {WEIGHT: tile.centres}).items():
                self.centres.store(kind, tile.selection, values)
            tile.gradient = None

        moving, self.tiles = self.tiles, []
        self._exchange.end_step()
        self.rule.settle(update.skip)
        list(self.arrays.map(move, moving))
