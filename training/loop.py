"""The training loop."""

import logging
from collections import Counter

from facemill.errors import FacemillError
from facemill.training.run import Callback, Run

log = logging.getLogger(__name__)


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Those that have a state. The second of one name is NAME#2, so that none overwrites another's."""
    named, uses = {}, Counter[str]()
    for callback in callbacks:
        if callback.has_state:
            uses[callback.name] += 1
            named[callback.name if uses[callback.name] == 1 else f"{callback.name}#{uses[callback.name]}"] = callback
    return named


def _what_is_saved(run: Run) -> str:
    if run.saved_step is None:
        return "No checkpoint was saved."
    if run.saved_step == run.step:
        return f"The run is saved at step {run.step}."
    return f"The last good checkpoint is of step {run.saved_step}."


def fit(run: Run, callbacks: list[Callback]) -> None:
    run.callbacks = _by_name(callbacks)
    for name, callback in run.callbacks.items():
        if run.resumed and (state := run.resumed["callbacks"].get(name)) is not None:
            callback.restore(state)
    for callback in callbacks:
        callback.start(run)
    while not (run.finished or run.stopping or run.failure):
        run.advance()
        run.watchdog.training()
        for callback in callbacks:
            if run.failure:
                callback.halted(run)
            else:
                callback.after_step(run)
    for callback in callbacks:
        callback.finish(run)
    run.agree()  # no rank leaves, or fails, before rank 0 has everything on disk
    run.stops.clear()
    if run.failure:
        raise FacemillError(f"{run.failure.removesuffix('.')}. {_what_is_saved(run)}")
    if not run.finished:
        log.info("Stopped after step %d by %s. The same command resumes.", run.step, run.stopping)
