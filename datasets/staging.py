"""Replacing the files of a packed set all together, in a folder that may hold other files too.

The new set is built aside and then renamed to `.packed`: from that moment it is the folder's set. Its files are moved
into place one by one, and if the process is killed meanwhile, whoever opens the folder next moves the rest.
"""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from facemill import files
from facemill.errors import FacemillError

FINISHED = ".packed"
GONE = ".gone"  # the ending of an empty file that stands for the removal of the old set's file
RECORDS, INDEX = "train.rec", "train.idx"


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Signals that would end the process wait until the block is over."""
    held: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    ending = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if in_main else ()
    handlers = {each: signal.signal(each, lambda number, _: held.append(number)) for each in ending}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in held:
            signal.raise_signal(number)


def finish_swap(folder: Path) -> None:
    """Move a finished set's files into place, if any are waiting. There is a whole `train.rec` at every moment."""
    finished = folder / FINISHED
    if not finished.is_dir():
        return
    with files.writing(folder), files.locked(folder / f"{FINISHED}.lock", wait=True), _undisturbed():
        if not finished.is_dir():  # another process was first
            return
        if (finished / RECORDS).exists():  # a .rec can do without an index, but not with that of another
            (folder / INDEX).unlink(missing_ok=True)
        for path in sorted(finished.iterdir(), key=lambda path: (path.name == INDEX, path.name == RECORDS)):
            if path.suffix == GONE:
                (folder / path.stem).unlink(missing_ok=True)
                path.unlink()
            else:
                path.replace(folder / path.name)
        files.sync(folder)
        finished.rmdir()


@contextmanager
def staged(folder: Path, outputs: Sequence[str]) -> Iterator[Path]:
    """Yield a folder to build a set in, which replaces the `outputs` in `folder` if the block succeeds.

    No other pack can have the folder meanwhile, so what the block finds there is what it will replace.
    """
    folder = folder.resolve()
    is_new = not folder.exists()
    lock = folder.with_name(f".{folder.name}.packing") if is_new else folder / ".packing"
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(lock, wait=False) as held:
        if not held or (is_new and folder.exists()):
            raise FacemillError(f"another pack is writing {folder}. Wait for it, or choose another folder.")
        finish_swap(folder)
        files.sweep(folder.parent)  # a pack that was killed before the folder existed
        with files.writing(folder), files.workspace(folder if is_new else folder / "set") as work:
            building = work / "set"
            building.mkdir()
            yield building
            if is_new:
                files.commit(building, folder)
                return
            for name in outputs:
                if (folder / name).is_dir():
                    raise FacemillError(f"cannot write {folder / name}: it is a folder")
                if not (building / name).exists():
                    (building / f"{name}{GONE}").touch()
            with _undisturbed():
                files.commit(building, folder / FINISHED)
                finish_swap(folder)
