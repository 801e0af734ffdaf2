"""Progress bars and tables for a person at a terminal."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def watched() -> bool:
    """Whether a person sees this process's error stream. Under mpirun that is mpirun's own stream."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        launcher = os.path.realpath(f"/proc/{os.getppid()}/fd/2")
        return os.environ["OMPI_COMM_WORLD_RANK"] == "0" and launcher.startswith(("/dev/pts/", "/dev/tty"))
    return sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any] | None = None, *, what: str | None, unit: str = "img", **options: Any) -> tqdm:
    """Without `what`, it shows nothing."""
    return tqdm(items, desc=what, unit=unit, disable=not (what and watched()), leave=False, ncols=100, **options)


def printable(text: object) -> str:
    """Text with control characters spelled out, so that a file's name cannot drive the terminal or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
