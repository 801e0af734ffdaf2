"""The training loop."""

import logging
from collections import Counter

from facemill.errors import FacemillError
from facemill.training.progress import Progress
from facemill.training.run import Callback, Run
from facemill.training.state import State

log = logging.getLogger(__name__)


class CallbackStates:
    """The second callback of one name is NAME#2, so that none overwrites another's state."""

    version = 1

    def __init__(self, callbacks: list[Callback], rank: int) -> None:
        self.rank, self.named, uses = rank, dict[str, Callback](), Counter[str]()
        for callback in callbacks:
            if callback.has_state:
                uses[callback.name] += 1
                suffix = f"#{uses[callback.name]}" if uses[callback.name] > 1 else ""
                self.named[callback.name + suffix] = callback

    def state(self) -> State:
        states = {name: callback.state() for name, callback in self.named.items() if self.rank == 0}
        return State({name: state for name, state in states.items() if state is not None})

    def restore(self, state: State) -> None:
        for name, callback in self.named.items():
            if state.data.get(name) is not None:
                callback.restore(state.data[name])


def _what_is_saved(progress: Progress) -> str:
    if progress.saved_step is None:
        return "No checkpoint was saved."
    if progress.saved_step == progress.step:
        return f"The run is saved at step {progress.step}."
    return f"The last good checkpoint is of step {progress.saved_step}."


def fit(run: Run, callbacks: list[Callback]) -> None:
    run.parts.add("callbacks", CallbackStates(callbacks, run.rank))
    run.parts.drop_unclaimed()
    for callback in callbacks:
        callback.start(run)
    while not (run.finished or run.stopping or run.failure):
        run.stepper.advance()
        run.watchdog.training()
        for callback in callbacks:
            if run.failure:
                callback.halted(run)
            else:
                callback.after_step(run)
    for callback in callbacks:
        callback.finish(run)
    run.agreement.agree()  # no rank leaves, or fails, before rank 0 has everything on disk
    run.agreement.stops.clear()
    if run.failure:
        raise FacemillError(f"{run.failure.removesuffix('.')}. {_what_is_saved(run.progress)}")
    if not run.finished:
        log.info("Stopped after step %d by %s. The same command resumes.", run.step, run.stopping)
