"""What a checkpoint holds, as the program sees it: a record of the run, and the state of each of its parts."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypedDict, TypeVar

from facemill.errors import FacemillError
from facemill.networks.base import Weights

Json = Any  # plain lists, dictionaries, numbers and text


class Origin(TypedDict):
    """What tells a run from others."""

    identity: dict[str, Json]
    spot_checks: list[Json] | None
    pretrained_checksum: int | None
    defaults: int  # the edition that it began with


class Record(Origin):
    step: int
    seen: int
    score: float | None
    recipe: dict[str, Json]
    config: dict[str, Json]  # what config.json is written from


@dataclass(frozen=True)
class State:
    """Of one part. It raises its version when the meaning changes, and goes on reading the earlier ones."""

    data: Json = None
    arrays: dict[str, Weights] = field(default_factory=dict)  # each is a file of the checkpoint
    version: int = 1


@dataclass(frozen=True)
class Saved:
    record: Record
    parts: dict[str, State]


class Stateful(Protocol):
    @property
    def version(self) -> int: ...

    def state(self) -> State:
        """Called on all ranks together. Rank 0's is saved."""

    def restore(self, state: State) -> None:
        """Called on all ranks together, with rank 0's state."""


Part = TypeVar("Part", bound=Stateful)


class Parts:
    """The stateful parts of a run, by name."""

    def __init__(self, saved: dict[str, State]) -> None:
        self._parts: dict[str, Stateful] = {}
        self._saved = dict(saved)

    def add(self, name: str, part: Part) -> Part:
        """From now on it is saved with the run. If the run is resumed, it is restored here."""
        self._parts[name] = part
        if state := self._saved.pop(name, None):
            if state.version > part.version:
                raise FacemillError(
                    f"the checkpoint has version {state.version} of its part {name!r}, and this Facemill reads up to "
                    f"{part.version}. Upgrade Facemill."
                )
            part.restore(state)
        return part

    def drop_unclaimed(self) -> None:
        """Let go of the saved parts that this job does not have."""
        self._saved.clear()

    def states(self) -> dict[str, State]:
        return {name: replace(part.state(), version=part.version) for name, part in self._parts.items()}
