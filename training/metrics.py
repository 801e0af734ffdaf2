"""The one store that callbacks put figures into and that the writers read."""

import statistics
from collections import deque

from facemill.training.state import State


class Metrics:
    version = 1

    def __init__(self, window: int) -> None:
        self.row: dict[str, float] = {}  # what was put at the current step, and so what the writers will write
        self.latest: dict[str, float] = {}
        self._window = window
        self._recent: dict[str, deque[float]] = {}
        self._sums: dict[str, list[float]] = {}

    def put(self, name: str, value: float) -> None:
        self.row[name] = self.latest[name] = float(value)

    def observe(self, name: str, value: float) -> None:
        """Note a figure of one step, to be reported as a median or a mean."""
        self._recent.setdefault(name, deque(maxlen=self._window)).append(value)
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = [total + value, count + 1]

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(values) for name, values in self._recent.items()}

    def take_means(self) -> dict[str, float]:
        """The mean of each observed figure since the last call."""
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def state(self) -> State:
        recent = {name: list(values) for name, values in self._recent.items()}
        return State({"latest": dict(self.latest), "recent": recent, "sums": dict(self._sums)})

    def restore(self, state: State) -> None:
        self.latest, self._sums = state.data["latest"], state.data["sums"]
        self._recent = {name: deque(values, self._window) for name, values in state.data["recent"].items()}
