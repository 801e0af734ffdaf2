"""Imports run one way, as docs/architecture.md lists the layers."""

import ast

from support import ROOT

SCRIPTS = ("evaluation/verification.py", "evaluation/ijb.py")
LAYERS = [
    ("train", "commands", *SCRIPTS),
    ("callbacks", "cleaning"),
    ("training",),
    ("settings", "default"),
    ("evaluation",),
    ("engines",),
    ("networks",),
    ("datasets",),
    ("errors", "files", "imports", "randomness", "terminal"),
]
FRAMEWORKS = {"mxnet", "horovod", "torch", "timm"}


def layer(path):
    return next(n for n, names in enumerate(LAYERS) if path in names or path.removesuffix(".py").split("/")[0] in names)


def imported(tree):
    """At run time, so not for annotations alone."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"facemill.{each.name}" if node.module == "facemill" else node.module for each in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imported(node)


def test_imports_run_down_and_frameworks_stay_in_their_folders():
    places = [ROOT / name.removesuffix(".py") for names in LAYERS for name in names if name not in SCRIPTS]
    sources = [
        path for place in places for path in (place.rglob("*.py") if place.is_dir() else [place.with_suffix(".py")])
    ]
    wrong = []
    for source in sources:
        path = source.relative_to(ROOT).as_posix()
        for name in imported(ast.parse(source.read_text())):
            first, _, rest = name.partition(".")
            upward = first == "facemill" and layer(rest.replace(".", "/") + ".py") < layer(path)
            if upward or (first in FRAMEWORKS and not path.startswith(("engines/", "networks/modules/"))):
                wrong.append((path, name))
    assert len(sources) > 100 and not wrong
