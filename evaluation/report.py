"""Verification results as one HTML page that needs no other file."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from facemill.evaluation.metrics import roc
from facemill.evaluation.pages import data_uri, face_uri, render_page, resource
from facemill.evaluation.pairings import Scored
from facemill.evaluation.rates import far_name
from facemill.evaluation.results import Comparison, Result, counted

SAME, DIFFERENT = "#1f77b4", "#e0801f"
STYLE = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "facemill"}


def _axes(xlabel: str, ylabel: str) -> Any:
    axes = Figure(figsize=(3.9, 2.9), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _picture(axes: Any) -> str:
    data = io.BytesIO()
    axes.figure.savefig(data, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri("svg+xml", data.getvalue())


def _roc(results: list[Result], shown: Result) -> str:
    """Models are numbered in the chart, so no user's text is ever drawn."""
    axes = _axes("False accept rate", "True accept rate")
    least = 1 / (~shown.pairs.same).sum()
    for number, result in enumerate(results, 1):
        curve = roc(-result.cosines, result.pairs.same)
        first = np.searchsorted(curve.far, least, "right") - 1
        width = 2 if result is shown else 1
        axes.plot(np.maximum(curve.far[first:], least), curve.tar[first:], lw=width, label=f"model {number}")
    axes.set(xscale="log", xlim=(min(least, 0.1), 1))
    if results[1:]:
        axes.legend(frameon=False, loc="lower right")
    return _picture(axes)


def _histogram(result: Result) -> str:
    axes = _axes("Cosine without the mirror", "Listed pairs")
    cosines = result.served_cosines
    bins = np.linspace(min(-0.3, cosines.min()), 1.0001, 66)
    for kind, colour, label in ((~result.pairs.same, DIFFERENT, "different"), (result.pairs.same, SAME, "same")):
        axes.hist(cosines[kind], bins, histtype="stepfilled", color=colour, alpha=0.7, label=label)
    axes.axvline(result.point.threshold, color="black", ls="--", lw=1, label="to deploy")
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1)
    return _picture(axes)


def _folds(result: Result) -> str:
    axes = _axes("Fold", "Accuracy")
    accuracies = result.figures["fold_accuracies"]
    axes.plot(range(1, len(accuracies) + 1), accuracies, "o", color=SAME)
    axes.axhline(result.figures["accuracy_flip"], color="black", ls="--", lw=1)
    axes.set_xticks(range(1, len(accuracies) + 1, 1 + len(accuracies) // 16))
    return _picture(axes)


def _pictured(result: Result, wrong: Scored) -> list[dict[str, Any]]:
    pairs = result.pairs
    return [
        {
            "cosine": cosine,
            "faces": [face_uri(pairs.decode(index, (112, 112))) for index in images],
            "names": [pairs.name(index) for index in images],
        }
        for *images, cosine in zip(*wrong, strict=True)
    ]


def _details(result: Result, results: list[Result]) -> dict[str, Any]:
    return {
        "result": result,
        "charts": {"ROC": _roc(results, result), "Scores": _histogram(result), "Accuracy by fold": _folds(result)},
        "false_accepts": _pictured(result, result.point.worst_accepts),
        "false_rejects": _pictured(result, result.point.worst_rejects),
    }


def render(
    results: dict[str, list[Result]], comparisons: dict[str, list[Comparison]], settings: list[list[str]]
) -> str:
    """`results` has each set's results, one for each model. `settings` is a table of how their runs differ."""
    with matplotlib.rc_context(STYLE):
        sections = [
            {
                "name": name,
                "results": scored,
                "warnings": list(dict.fromkeys(warning for result in scored for warning in result.warnings)),
                "comparisons": comparisons[name],
                "details": [_details(result, scored) for result in scored],
            }
            for name, scored in results.items()
        ]
    template = resource("facemill.evaluation", "report.html")
    return render_page(template, sections=sections, settings=settings, counted=counted, far_name=far_name)
