"""Importing what a user names, and a library without the optional packages that it would drag in."""

import functools
import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from facemill.errors import FacemillError, some


def _import_file(name: str, folders: Sequence[str]) -> ModuleType:
    """Under its own name, unless another module has that."""
    paths = [Path(folder, os.path.expanduser(name.replace("\\", "/"))).resolve() for folder in folders]
    if not (path := next(filter(Path.is_file, paths), None)):
        raise ImportError(f"there is no file {some(dict.fromkeys(paths))}")
    _search_first([str(path.parent)])
    for module_name in (path.stem, f"{path.stem}_{zlib.crc32(os.fsencode(path)):08x}"):
        if module_name not in sys.modules:
            break
        if getattr(sys.modules[module_name], "__file__", None) == str(path):
            return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec and spec.loader
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def _search_first(folders: Sequence[str]) -> None:
    """In front, since `python train.py` puts the checkout there, whose folders have such names as `networks`."""
    first = list(map(os.path.abspath, folders))
    sys.path[:] = [*first, *(each for each in sys.path if each not in first)]
    importlib.invalidate_caches()


def import_object(spec: str, kind: str, folders: Sequence[str]) -> object:
    """`module:name`, with the module looked for first in `folders`; or `path/to/file.py:name`."""
    place, _, name = spec.rpartition(":" if ":" in spec else ".")
    _search_first(folders)
    try:
        module = _import_file(place, folders) if place.endswith(".py") else importlib.import_module(place)
        return functools.reduce(getattr, name.split("."), module)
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
