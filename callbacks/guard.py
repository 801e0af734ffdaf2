"""Users' own callbacks, and keeping a callback's failure from costing the run."""

import copy
import inspect
import json
import logging
from typing import Any

from facemill import randomness
from facemill.errors import FacemillError
from facemill.training.extensions import name_of
from facemill.training.run import Callback, Run

log = logging.getLogger(__name__)


def own_callback(given: object) -> Callback:
    """An instance, from itself or its class. Only a subclass of Callback is ever called."""
    if isinstance(given, Callback):
        return given
    if not (inspect.isclass(given) and issubclass(given, Callback)):
        raise FacemillError(f"the callback {name_of(given)!r} is not a subclass of facemill.callbacks.Callback")
    return given()


class Guarded(Callback):
    """If the callback fails after a step, all ranks save and stop, and only then is the error raised."""

    def __init__(self, inner: Callback) -> None:
        self.inner, self.failed = inner, False
        self._latest_state: Any = None

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def has_state(self) -> bool:
        return self.inner.has_state

    def start(self, run: Run) -> None:
        self._run = run
        with randomness.LOCK:
            self.inner.start(run)

    def _call(self, event: str, run: Run) -> None:
        if self.failed:
            return
        try:
            with randomness.LOCK:  # what it draws must not come out of an augmentation's seed
                getattr(self.inner, event)(run)
        except (Exception, SystemExit) as error:
            log.error(
                "The callback %s failed at step %d",
                self.name,
                run.step,
                exc_info=not isinstance(error, OSError),
                extra={"everywhere": True},
            )
            self.failed = True
            run.fail(f"the callback {self.name} failed: {error!r}")

    def after_step(self, run: Run) -> None:
        self._call("after_step", run)

    def halted(self, run: Run) -> None:
        self._call("halted", run)

    def finish(self, run: Run) -> None:
        self._call("finish", run)

    def state(self) -> Any:
        """If the callback has no state to give, the checkpoint gets its latest one, and the run stops."""
        try:
            self._latest_state = json.loads(json.dumps(self.inner.state()))
        except Exception as error:
            self._run.fail(f"the state of the callback {self.name} is not JSON data: {error!r}")
        return self._latest_state

    def restore(self, state: Any) -> None:
        self._latest_state = copy.deepcopy(state)
        self.inner.restore(state)
