"""The errors that users are meant to read."""

import difflib
from collections.abc import Iterable


class FacemillError(Exception):
    """A mistake in a flag, file or installation. Commands print the message and no traceback."""


class Untrainable(FacemillError):
    """An ONNX file that cannot be read as a graph. It may still run in ONNX Runtime."""


def unknown(kind: str, name: str, known: Iterable[str], listed: bool = True) -> FacemillError:
    """The error for a name that is not one of `known`, with the nearest match if there is one."""
    choices = list(known)
    near = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices) if listed else some(choices)}."
    return FacemillError(f"unknown {kind} {name!r}. {hint}")


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
