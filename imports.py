"""Importing what a user names, and a library without the optional packages that it would drag in."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from facemill.errors import FacemillError


def import_object(spec: str, kind: str, folders: Sequence[str]) -> object:
    """`module:name`, with the module looked for first in `folders`; or `path/to/file.py:name`."""
    place, _, name = spec.rpartition(":" if ":" in spec else ".")
    if place.endswith(".py"):
        folder, file = os.path.split(place.replace("\\", "/"))
        folders, place = [os.path.join(each, os.path.expanduser(folder)) for each in folders], file.removesuffix(".py")
    # In front, since `python train.py` puts the checkout there, whose folders have such names as `networks`.
    first = list(map(os.path.abspath, folders))
    sys.path[:] = [*first, *(each for each in sys.path if each not in first)]
    importlib.invalidate_caches()
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(place))
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise FacemillError(f"cannot import the {kind} {spec!r}, written as module:name: {error}") from None


@contextmanager
def hiding(*names: str) -> Iterator[None]:
    """Within the block, those of these packages that are not loaded yet seem not to be installed."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
