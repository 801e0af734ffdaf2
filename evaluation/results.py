"""One model's result on one set, and how `verify` words it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from facemill.datasets.images import Size
from facemill.datasets.pairs import PairSet
from facemill.evaluation.crops import crop_warnings
from facemill.evaluation.deploying import Difference, Point, Protocol
from facemill.evaluation.embedding import unit
from facemill.evaluation.leaks import leak_warning, people_behind
from facemill.evaluation.metrics import all_figures, distances, fold_accuracies
from facemill.evaluation.models import ModelSource
from facemill.evaluation.rates import far_name
from facemill.terminal import printable, table

log = logging.getLogger(__name__)
Figures = dict[str, Any]


def warnings_about(pairs: PairSet, protocol: Protocol, source: ModelSource, size: Size) -> list[str]:
    """What a model's figures on a set should be read with. They are logged too."""
    shortfall = protocol.shortfall and f"{pairs.path}: {protocol.shortfall}."
    found = [*crop_warnings(pairs, size), leak_warning(pairs, people_behind(source.path), source.name), shortfall]
    warnings = [warning for warning in found if warning]
    for warning in warnings:
        log.warning("%s", printable(warning))
    return warnings


def _accuracy_of_groups(distance: np.ndarray, pairs: PairSet, protocol: Protocol, folds: int) -> dict[str, float]:
    """As papers on RFW give it: each group's own pairs, at its own thresholds. Only if no pair crosses groups."""
    inside = {name: among[pairs.pairs].all(1) for name, among in protocol.groups.items()}
    if (
        len(inside) < 2
        or not np.any(list(inside.values()), 0).all()
        or min(each.sum() for each in inside.values()) < folds
    ):
        return {}
    return {name: float(fold_accuracies(distance[own], pairs.same[own], folds).mean()) for name, own in inside.items()}


@dataclass(frozen=True)
class Result:
    model: str
    pairs: PairSet
    figures: Figures
    cosines: np.ndarray  # of the listed pairs, with the mirror
    served_cosines: np.ndarray  # and without it
    point: Point
    warnings: list[str]

    @classmethod
    def of(
        cls, model: str, pairs: PairSet, raw: np.ndarray, protocol: Protocol, folds: int, warnings: list[str]
    ) -> "Result":
        """From the raw embeddings of the images and their mirrors."""
        distance, point = distances(raw.sum(0), pairs.pairs), protocol.measure(unit(raw[0]))
        figures = all_figures(raw, pairs, protocol.pairing.people, folds) | {"deploy": point.figures()}
        if accuracies := _accuracy_of_groups(distance, pairs, protocol, folds):
            errors = 1 - np.array(list(accuracies.values()))
            figures["group_accuracy"] = {
                "groups": accuracies,
                "mean": float(1 - errors.mean()),
                "deviation": float(errors.std(ddof=1)),
                "error_ratio": float(errors.max() / errors.min()) if errors.min() else None,
            }
        return cls(model, pairs, figures, 1 - distance / 2, 1 - distances(raw[0], pairs.pairs) / 2, point, warnings)

    def mistakes(self) -> dict[str, np.ndarray]:
        """The numbers of the listed pairs that are wrong at the most accurate threshold, worst first."""
        order = np.argsort(self.cosines, kind="stable")
        same, accepted = self.pairs.same[order], self.cosines[order] > self.figures["threshold_cosine"]
        return {"false_matches": order[accepted & ~same][::-1], "false_non_matches": order[same & ~accepted]}


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 0.1 else f"{share:.2%}"


def counted(errors: Figures) -> str:
    """Some false accepts or false rejects."""
    if not errors["pairs"]:
        return "no pairs"
    lowest, highest = map(percent, errors["ci95"])
    return f"{errors['count']:,} of {errors['pairs']:,}, or {percent(errors['rate'])} ({lowest} to {highest})"


def deploy_lines(deploy: Figures) -> Iterator[str]:
    over = "all pairs of its images" if deploy["pairs"] == "all" else "its listed pairs"
    yield (
        f"Threshold to deploy: cosine above {deploy['threshold_cosine']:.4f}, without flip, for a false accept rate "
        f"of {far_name(deploy['far'])} over {over}"
    )
    yield f"  False accepts: {counted(deploy['false_accepts'])}"
    yield f"  False rejects: {counted(deploy['false_rejects'])}"
    if deploy["groups"]:
        rows = ([name, *map(counted, errors.values())] for name, errors in deploy["groups"].items())
        lines = table([["Group", "False accepts within it", "False rejects"], *rows]).splitlines()
        yield from (f"  {line}" for line in lines)


def describe(result: Result) -> str:
    figures, impostors = result.figures, result.figures["pairs"] - result.figures["matching_pairs"]

    def threshold(of: Figures) -> str:
        return f"cosine above {of['threshold_cosine']:.4f}, squared distance under {of['threshold_distance']:.4f}"

    def most_accurate(of: Figures) -> str:
        accepted = f"{round(of['far'] * impostors):,} of {impostors:,} non-matching pairs ({percent(of['far'])})"
        return f"{threshold(of)}, is the most accurate here, and accepts {accepted}"

    lines = [
        f"XNorm: {figures['xnorm']:f}",
        f"Accuracy: {figures['accuracy']:.5f}+-{figures['accuracy_std']:.5f}",
        f"Accuracy-Flip: {figures['accuracy_flip']:.5f}+-{figures['accuracy_flip_std']:.5f}",
        "95% interval: {:.5f} to {:.5f}".format(*figures["accuracy_flip_ci95"]),
        f"AUC: {figures['auc']:.5f}",
        f"EER: {figures['eer']:.5f}",
        *(f"TAR@FAR={far}: {each['tar']:.5f} at {threshold(each)}" for far, each in figures["tar_at_far"].items()),
        f"Threshold: {most_accurate(figures)}",
        f"Threshold without flip: {most_accurate(figures['no_flip'])}",
        *deploy_lines(figures["deploy"]),
    ]
    if groups := figures.get("group_accuracy"):
        lines += [f"Accuracy-Flip of {printable(name)}: {each:.5f}" for name, each in groups["groups"].items()]
        ratio = f"; largest error over smallest {groups['error_ratio']:.2f}" if groups["error_ratio"] else ""
        lines.append(f"Accuracy-Flip over the groups: {groups['mean']:.5f}+-{groups['deviation']:.5f}{ratio}")
    return "\n".join(f"[{printable(result.pairs.title)}]{line}" for line in lines)


@dataclass(frozen=True)
class Comparison:
    """Of a later model with the first."""

    result: Result
    first: Result
    difference: Difference

    @classmethod
    def of_all(cls, results: list[Result]) -> list["Comparison"]:
        first, *later = results
        return [cls(result, first, Difference.between(result.point, first.point)) for result in later]

    def figures(self) -> Figures:
        difference = self.difference
        return {
            "model": self.first.model,
            "verdict": difference.verdict,
            "tar": difference.tar,
            "ci95": difference.ci95,
        }

    @property
    def words(self) -> str:
        verdict, one, other = self.difference.verdict, self.result, self.first
        if verdict == "undecided":
            finding = f"This set cannot tell {one.model} from {other.model}, so choose on other grounds, or add people"
        else:
            finding = f"{one.model} is {verdict} than {other.model}"
        lowest, highest = (f"{100 * each:+.2f}" for each in self.difference.ci95)
        return (
            f"{finding}. At a false accept rate of {far_name(one.point.protocol.far)} it accepts {one.point.tar:.2%} "
            f"of matches against {other.point.tar:.2%}; the difference is likely from {lowest} to {highest} points."
        )
