"""The images that a run has left out."""

import logging

from facemill.datasets.loader import Stream
from facemill.default import Settings
from facemill.terminal import printable

log = logging.getLogger(__name__)


class BadImages:
    """The same on every rank."""

    def __init__(self, stream: Stream, settings: Settings, known: list[int]) -> None:
        self.dataset, self.known = stream.dataset, set(known)
        self.limit = max(settings.max_bad_images, int(settings.max_bad_share * len(self.dataset)))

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
