"""The head's arithmetic on one tile of classes. docs/partial-fc.md derives it, under the same names.

These are functions of arrays alone, so an engine may compile them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from facemill.engines.arrays import Array, Arrays
from facemill.training.margins import Changed, LogitRule

LARGEST_EXPONENT = 64.0  # exp(64), summed over a billion classes, is still finite in float32
TINY = 1e-20  # under a square root, so that a zero vector has a finite inverse length


class Targets(NamedTuple):
    """For each image of the global batch: the place of its class in a tile, and 1 if the class is in that tile."""

    rows: Array
    columns: Array
    here: Array


class Largest(NamedTuple):
    """Over a class's sub-centres."""

    values: Array
    winners: Array | None  # the number of the sub-centre that gave each; None if a class has only one


class Kept(NamedTuple):
    """What a tile keeps between the forward and the backward pass."""

    terms: Array  # e_j g'(c_j), as classes x images; 0 at the targets
    winners: Array | None  # of each term
    target_winners: Array | None
    inverse_lengths: list[Array]  # 1 / |w|, for each sub-centre
    targets: Targets


class Sums(NamedTuple):
    """For each image, over some of the classes."""

    negatives: Array  # N
    plain_negatives: Array  # N as it would be with no rule
    largest: Array  # the largest term of that
    target_cosines: Array  # c_y, or 0 if y is not among these classes


class Softmax(NamedTuple):
    """For each image, what the tiles' gradients are made of. Both leave out the factor s."""

    inverse_totals: Array  # 1 / Z
    of_target: Array  # -f'(c_y) N / Z


def shift(scale: float, upper_bound: float = 1.0) -> float:
    """b."""
    return max(0.0, scale * upper_bound - LARGEST_EXPONENT)


def _largest(ops: Arrays, candidates: Sequence[Array]) -> Largest:
    """The first wins a tie."""
    values, winners = candidates[0], None
    for number, candidate in enumerate(candidates[1:], 1):
        won = ops.as_numbers(candidate > values) * number
        winners = won if winners is None else ops.math.maximum(winners, won)
        values = ops.math.maximum(values, candidate)
    return Largest(values, winners)


def _won_by(ops: Arrays, number: int, winners: Array | None, values: Array) -> Array:
    return values if winners is None else values * ops.as_numbers(winners == number)


def _inverse_lengths(ops: Arrays, vectors: Array) -> Array:
    return 1 / ops.math.sqrt(ops.row_dot(vectors, vectors) + TINY)


def target_cosines(ops: Arrays, centres: Sequence[Array], unit: Array, targets: Targets) -> Largest:
    """c_y at full precision, or 0 if y is in another tile."""
    chosen = [ops.take(each, targets.rows) for each in centres]
    values, winners = _largest(ops, [ops.row_dot(each, unit) * _inverse_lengths(ops, each) for each in chosen])
    return Largest(values * targets.here, winners)


def _exponentials(ops: Arrays, logits: Array, targets: Targets, shifted_by: float) -> Array:
    """e_j, in the place of the logits."""
    if shifted_by:
        logits -= shifted_by
    values = ops.exp_in_place(logits)
    values[targets.rows, targets.columns] = values[targets.rows, targets.columns] * (1 - targets.here)
    return values


def _logits(ops: Arrays, centres: Array, unit: Array, factors: Array) -> Array:
    logits = ops.matmul(centres, unit, transpose_b=True)
    logits *= factors.reshape(-1, 1)
    return logits


def forward(
    ops: Arrays,
    rule: LogitRule,
    centres: Sequence[Array],
    unit: Array,
    targets: Targets,
    margined: Array | None,
    scale: float,
) -> tuple[Kept, Sums]:
    """`centres` has a matrix for each sub-centre. `margined` is f(c_y) in one row, if the rule reads it."""
    inverse_lengths = [_inverse_lengths(ops, each) for each in centres]
    of_each = [
        _logits(ops, each, unit, scale * inverse) for each, inverse in zip(centres, inverse_lengths, strict=True)
    ]
    logits, winners = _largest(ops, of_each)
    changed = rule.negatives(logits / scale, margined) if rule.changes_negatives else None
    terms = _exponentials(ops, logits, targets, shift(scale))
    negatives = plain_negatives = terms.sum(0)
    largest = ops.column_max(terms)
    if changed is not None:
        terms = _exponentials(ops, changed.values * scale, targets, shift(scale, rule.upper_bound))
        negatives = terms.sum(0)
        terms *= changed.slopes
    own = target_cosines(ops, centres, unit, targets)
    kept = Kept(terms, winners, own.winners, inverse_lengths, targets)
    return kept, Sums(negatives, plain_negatives, largest, own.values)


def backward(ops: Arrays, centres: Sequence[Array], unit: Array, kept: Kept, softmax: Softmax) -> tuple[Array, Array]:
    """The gradients of the unit embeddings, without the factor s, and of the centres, with any factor in `unit`."""
    of_classes, (rows, columns, here) = kept.terms, kept.targets  # the terms are overwritten
    of_classes *= softmax.inverse_totals.reshape(1, -1)
    of_unit, of_centres = [], []
    for number, (vectors, inverse_lengths) in enumerate(zip(centres, kept.inverse_lengths, strict=True)):
        of_cosines = _won_by(ops, number, kept.winners, of_classes)
        of_target = _won_by(ops, number, kept.target_winners, softmax.of_target * here)
        of_cosines[rows, columns] = of_cosines[rows, columns] + of_target
        of_cosines *= inverse_lengths.reshape(-1, 1)
        of_vectors = ops.matmul(of_cosines, unit)
        of_vectors -= vectors * (ops.row_dot(vectors, of_vectors) * inverse_lengths * inverse_lengths).reshape(-1, 1)
        of_centres.append(of_vectors)
        of_unit.append(ops.matmul(of_cosines, vectors, transpose_a=True))
    return sum(of_unit[1:], of_unit[0]), ops.concat(of_centres, 1) if of_centres[1:] else of_centres[0]


def _log_add_exp(ops: Arrays, a: Array, b: Array) -> Array:
    top = ops.math.maximum(a, b)
    return top + ops.math.log(ops.math.exp(a - top) + ops.math.exp(b - top))


def softmax(ops: Arrays, sums: Sums, margined: Changed, scale: float, bound: float) -> tuple[Softmax, list[Array]]:
    """From the sums over all ranks. Also each image's loss, its loss with no rule, and 1 if its class comes first."""
    target = scale * margined.values - shift(scale, bound)
    log_negatives = ops.math.log(sums.negatives + 1e-37)
    log_totals = _log_add_exp(ops, target, log_negatives)
    factors = Softmax(ops.math.exp(-log_totals), -ops.math.exp(log_negatives - log_totals) * margined.slopes)
    plain_target = scale * sums.target_cosines - shift(scale)
    plain_losses = _log_add_exp(ops, plain_target, ops.math.log(sums.plain_negatives + 1e-37)) - plain_target
    right = ops.as_numbers(ops.math.exp(plain_target) > sums.largest)
    return factors, [log_totals - target, plain_losses, right]
