"""Train a model. `python train.py`, plain or under mpirun, is `facemill train`; in Python it is `facemill.train`."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from facemill import engines
from facemill.callbacks.checkpoints import Checkpoints, final_model
from facemill.callbacks.dashboard import Dashboard
from facemill.callbacks.guard import Guarded, own_callback
from facemill.callbacks.statistics import Statistics
from facemill.callbacks.verification import Verification
from facemill.callbacks.writers import EpochRows, JsonLines, LogLines
from facemill.commands.common import FILE, run_command, setting_options
from facemill.engines.process import borrowed_process
from facemill.evaluation.faces import FaceModel
from facemill.networks.base import Model, Network
from facemill.settings import from_python, resolve
from facemill.training.extensions import EXTENSIBLE, name_of
from facemill.training.loop import fit
from facemill.training.run import Callback, Run
from facemill.training.setup import Caller, open_run
from facemill.training.stopping import pass_on_signal


def all_callbacks(own: list[Callback], rank: int) -> list[Callback]:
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


def _folders(config: Path | None) -> list[str]:
    return [str(config.parent), "."] if config else ["."]


def _fit(run: Run, given: Sequence[object]) -> None:
    fit(run, all_callbacks([own_callback(each) for each in (*run.extensions.callbacks, *given)], run.rank))


@dataclass
class Result:
    """What `facemill.train` returns, on every rank."""

    folder: Path
    step: int
    finished: bool  # False if the run was stopped before its end
    scores: dict[str, float]  # the Accuracy-Flip of `model` on each validation set
    _model: Model[Network] = field(repr=False)
    _engine: tuple[str, str, int | None] = field(repr=False)  # its name, device and GPU

    @cached_property
    def model(self) -> FaceModel:
        """The best model or, without validation, the latest. It is as `facemill.load` would give it."""
        return FaceModel.of(self._model, engines.start(*self._engine, guest=True))


def train(
    dataset: str | os.PathLike[str] | None = None,
    *,
    callbacks: Sequence[Callback | type[Callback] | str] = (),
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Train a model, or resume the run in `models_root`. Any setting of `facemill train` is a keyword.

    `network`, `loss`, `optimizer`, `augment` and each callback may be the object itself in place of its name.
    """
    objects = {name: settings[name] for name in EXTENSIBLE if not isinstance(settings.get(name), str | None)}
    flags = from_python(settings | {"dataset": dataset} | {name: name_of(each) for name, each in objects.items()})
    given = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    flags["callbacks"] = [each for each in given if isinstance(each, str)] or None
    path = Path(config) if config else None
    with borrowed_process(), open_run(resolve(flags, path), Caller(_folders(path), objects, owns_process=False)) as run:
        _fit(run, [each for each in given if not isinstance(each, str)])
        where = (run.engine.name, "cpu" if run.engine.gpu is None else "gpu", run.engine.gpu)
        result = Result(run.folder.absolute(), run.step, run.finished, run.best_scores, final_model(run), where)
    pass_on_signal(run.stopping)
    return result


@click.command("train")
@click.option("--config", type=FILE, help="A TOML file of settings. Flags win over it.")
@setting_options
def command(config: Path | None, **flags: Any) -> None:
    """Train a face-recognition model, or resume the run in --models-root. With no arguments, run the demo."""
    with open_run(resolve(flags, config), Caller(_folders(config))) as run:
        _fit(run, ())
    if run.rank == 0:
        click.echo(f"See the curves with: tensorboard --logdir {shlex.quote(str(run.folder / 'log_tensorboard'))}")


if __name__ == "__main__":
    run_command(command)
