"""The images that a run has left out."""

import logging

from facemill.datasets.loader import Stream
from facemill.default import Settings
from facemill.engines.world import World
from facemill.terminal import printable
from facemill.training.state import State

log = logging.getLogger(__name__)


class BadImages:
    """The same on every rank."""

    version = 1

    def __init__(self, stream: Stream, settings: Settings, world: World, same_listing: bool) -> None:
        """A saved list holds only with the `same_listing`, in which the images keep their numbers."""
        self.stream, self.dataset, self.world, self.same_listing = stream, stream.dataset, world, same_listing
        self.known: set[int] = set()
        self.limit = max(settings.max_bad_images, int(settings.max_bad_share * len(self.dataset)))

    def state(self) -> State:
        return State(sorted(self.known))

    def restore(self, state: State) -> None:
        """Those that are still bad."""
        listed = state.data if self.same_listing and self.world.rank == 0 else []
        still_bad = [index for index in listed if self.stream.image_if_usable(index) is None]
        self.known = set(self.world.gather_data(still_bad)[0])

    def news(self, bad: dict[int, str]) -> list[tuple[int, str]]:
        return [(index, cause) for index, cause in bad.items() if index not in self.known]

    def add(self, found: dict[int, str]) -> None:
        for index, cause in sorted(found.items()):
            self.known.add(index)
            log.warning("left out %s: %s", printable(self.dataset.name(index)), cause)

    def excess(self) -> str | None:
        """The error message, if there are too many."""
        if len(self.known) <= self.limit:
            return None
        return (
            f"{len(self.known):,} images of {self.dataset.path} are unusable, over the limit of {self.limit:,}. "
            "facemill inspect lists them all. Mend or delete them, or raise --max-bad-images to go on without them."
        )
