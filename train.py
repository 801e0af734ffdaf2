"""Train a model. `python train.py`, plain or under mpirun, is `facemill train`."""

import shlex
from pathlib import Path
from typing import Any

import click

from facemill.callbacks.checkpoints import Checkpoints
from facemill.callbacks.dashboard import Dashboard
from facemill.callbacks.guard import Guarded, import_callback
from facemill.callbacks.statistics import Statistics
from facemill.callbacks.verification import Verification
from facemill.callbacks.writers import EpochRows, JsonLines, LogLines
from facemill.commands.common import FILE, run_command, setting_options
from facemill.settings import resolve
from facemill.training.loop import fit
from facemill.training.run import Callback
from facemill.training.setup import open_run


def callbacks(own: list[Callback], rank: int) -> list[Callback]:
    """In the order that they run after each step."""
    writers = [JsonLines(), EpochRows(), Dashboard()] if rank == 0 else []
    return [
        Guarded(Statistics()),  # first, so that everything after it sees the step's figures
        Guarded(LogLines()),  # before verification, which takes a while
        Verification(),
        *map(Guarded, own),  # they see all the figures, and what they put is written too
        *map(Guarded, writers),
        Checkpoints(),  # last: a checkpoint holds the others' state, and the logs reach at least as far as it
    ]


@click.command("train")
@click.option("--config", type=FILE, help="A TOML file of settings. Flags win over it.")
@setting_options
def command(config: Path | None, **flags: Any) -> None:
    """Train a face-recognition model, or resume the run in --models-root. With no arguments, run the demo."""
    settings = resolve(flags, config)
    own = [import_callback(spec, [str(config.parent), "."] if config else ["."]) for spec in settings.callbacks]
    with open_run(settings) as run:
        fit(run, callbacks(own, run.world.rank))
    if run.world.rank == 0:
        click.echo(f"See the curves with: tensorboard --logdir {shlex.quote(str(run.folder / 'log_tensorboard'))}")


if __name__ == "__main__":
    run_command(command)
