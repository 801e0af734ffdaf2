"""Writing files and folders so that a crash leaves the old thing or the new one, never half of either.

Work in progress lies in a hidden folder beside its target, with a file that its process keeps locked. The system lets
go of that lock when the process dies, so any later writer, on any host, can tell what is abandoned and remove it.
"""

import csv
import fcntl
import io
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import psutil

from facemill.errors import FacemillError

PARTIAL = ".partial"
WORKSPACE = re.compile(r"\..*\.\d+-[0-9a-f]{8}\.partial", re.DOTALL)
BARE_PARTIAL = re.compile(r"\..*\.(\d{1,9})\.partial", re.DOTALL)  # from `partial_name`, with its process's number
OWNER = ".owner"  # the locked file in a workspace
UNCLAIMED_SECONDS = 3600  # a workspace gets its owner at once, unless its process is killed just then
FORMULA = re.compile(r"'*\s*[-=+@]")


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """A hidden name beside `path` to build it under, in a folder that no other host writes to. Else use `atomic`."""
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")


def commit(partial: Path, path: Path) -> None:
    """Give a finished file or folder its real name, durably."""
    for item in [*partial.iterdir(), partial] if partial.is_dir() else [partial]:
        sync(item)
    partial.replace(path)
    sync(path.parent)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    if bare := BARE_PARTIAL.fullmatch(path.name):
        return not psutil.pid_exists(int(bare[1]))
    if not WORKSPACE.fullmatch(path.name):
        return False
    if not (path / OWNER).exists():
        return time.time() - path.stat().st_mtime > UNCLAIMED_SECONDS
    with (path / OWNER).open("r+b") as owner:
        try:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _discard(path: Path) -> None:
    """Remove a partial. Its owner's file goes last, so that the next sweep finishes what a kill interrupts."""
    if path.is_symlink():
        return
    for item in path.iterdir() if path.is_dir() else []:
        if item.name != OWNER:
            remove(item)
    remove(path)


def sweep(folder: Path) -> None:
    """Remove what killed commands left half-written in a folder. What a live process is writing stays."""
    for path in folder.glob(f".*{PARTIAL}"):
        with suppress(OSError):  # another user's, or another sweep was first
            if _is_abandoned(path):
                _discard(path)


@contextmanager
def workspace(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path` to build it in. It goes when the block ends or, after a kill, with a sweep."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    folder = path.with_name(f".{path.name[:40]}.{os.getpid()}-{secrets.token_hex(4)}{PARTIAL}")
    folder.mkdir()
    try:
        claim = folder / f"{OWNER}-to-be"  # locked first and named after, so that no sweep finds it unlocked
        with claim.open("wb") as owner:
            with suppress(OSError):  # where a file system has no locks, no sweep gets one either
                fcntl.flock(owner, fcntl.LOCK_EX)
            claim.rename(folder / OWNER)
            yield folder
    finally:
        with suppress(OSError):  # with the lock gone, a sweep may be at it too
            _discard(folder)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path`, or its partial, into a message that names `path`."""
    try:
        yield
    except OSError as error:
        about = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | Path) else path
        if PARTIAL not in str(about) and about not in (path, *path.parents):
            raise  # about a file that was being read
        raise FacemillError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name, and rename what was built there to `path` if the block succeeds."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device must not be replaced
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    with writing(path), workspace(path) as folder:
        yield folder / path.name
        commit(folder / path.name, path)


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Hold the lock file `path`, which exists only meanwhile. Yields False if another process has it."""
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            except OSError:  # a file system without locks
                pass
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            if current:  # else its holder removed it after we had opened it
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                return
    yield False


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def row_writer(file: TextIO) -> Callable[[Sequence[object]], None]:
    """It writes tab-separated rows. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    plain = csv.writer(file, delimiter="\t", lineterminator="\n")
    quoted = csv.writer(file, delimiter="\t", lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)

    def write_row(row: Sequence[object]) -> None:
        cells = [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
        # Before Python 3.13, csv quotes only the line ending that it writes itself.
        writer = quoted if any("\r" in str(cell) for cell in cells) else plain
        writer.writerow(cells)

    return write_row


@contextmanager
def writing_table(path: Path) -> Iterator[Callable[[Sequence[object]], None]]:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield row_writer(file)


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with writing_table(path) as write_row:
        for row in rows:
            write_row(row)


def read_table(path: Path) -> list[list[str]]:
    """The rows that `write_table` was given, as text. A carriage return on its own ends no row, quoted or not."""
    text = re.sub(r"\r(?!\n)", "\0", read_text(path, newline=""))
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter="\t"))
    except csv.Error as error:
        raise FacemillError(f"{path} is damaged: {error}") from None
    return [[as_written(cell.replace("\0", "\r")) for cell in row] for row in rows if "".join(row).strip()]


def as_written(cell: str) -> str:
    """Without the apostrophe that keeps it from being a formula."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def read_text(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise FacemillError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise FacemillError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def refuse_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FacemillError(f"{path} exists. Choose another name, or pass --overwrite.")


def cache_folder() -> Path:
    """Where indexes and the demo's faces are kept. Everything in it can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "facemill"
