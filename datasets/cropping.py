"""Turning people's pictures into the crops that `pack` stores, with an account of each that is special."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from facemill.datasets.align import Cropper
from facemill.datasets.images import BadImage, decode, encode, is_portable, is_sound_jpeg
from facemill.datasets.parallel import ordered_map
from facemill.datasets.people import Person, Picture, Reader, checksum
from facemill.datasets.sets import Dataset
from facemill.terminal import progress

MOST_STRETCH = 1.25  # of one side against the other, before --resize notes it


class Note(NamedTuple):
    """Something to look at in a picture that was packed. Each kind is counted on the screen and listed in a file."""

    kind: str  # reads after a count of pictures
    detail: str = ""


class Crop(NamedTuple):
    person: Person
    picture: Picture
    data: bytes
    checksum: str  # of the picture as its source has it, or "" if none was asked for
    notes: Sequence[Note] = ()


@dataclass
class Cropping:
    reader: Reader
    cropper: Cropper
    not_aligned: Collection[Dataset] = ()  # sources that call their crops aligned, wrongly
    left_out: list[tuple[str, str]] = field(default_factory=list)  # each picture with the reason
    unusable: int = 0  # how many of those are so by a fault of their own
    notes: list[tuple[str, Note]] = field(default_factory=list)

    def _cut(self, picture: Picture, image: np.ndarray) -> tuple[np.ndarray, list[Note]]:
        """The crop, which is `image` itself if that is right already, and what there is to note about it."""
        source, number = picture
        notes = []
        if self.cropper.align:
            aligned = source.aligned(number) and source not in self.not_aligned
            found = self.cropper.crop(image, source.marks(number), aligned)
            if found.contested:
                notes.append(Note("had a second face nearly as dominant"))
            if found.turned:
                notes.append(Note("had to be turned upright", f"{found.turned} degrees anticlockwise"))
            return found.pixels, notes
        crop = self.cropper(image)
        stretch = (image.shape[0] / image.shape[1]) / (crop.shape[0] / crop.shape[1])
        if max(stretch, 1 / stretch) > MOST_STRETCH:
            notes.append(Note("changed shape under --resize", f"{image.shape[1]}x{image.shape[0]}"))
        return crop, notes

    def _prepare(self, person: Person, picture: Picture, summed: bool) -> Crop | tuple[Picture, str]:
        try:
            data = self.reader.read(picture)
            found = checksum(data) if summed else ""
            if not self.cropper.align and is_sound_jpeg(data, self.cropper.size) and is_portable(data):
                return Crop(person, picture, data, found)
            image = decode(data)
            crop, notes = self._cut(picture, image)
        except BadImage as error:
            return picture, str(error)
        return Crop(person, picture, data if crop is image and is_portable(data) else encode(crop), found, notes)

    def crops(self, people: Sequence[Person], what: str, checksums: int | None = None) -> Iterator[Crop]:
        """Each usable picture, person by person. Of each person, all or the first `checksums` get a checksum."""
        jobs = (
            (person, picture, checksums is None or place < checksums)
            for person in people
            for place, picture in enumerate(person.pictures())
        )
        prepared = ordered_map(lambda job: self._prepare(*job), jobs, 4 if self.cropper.align else 128)
        for result in progress(prepared, what=what, total=sum(person.count for person in people)):
            if isinstance(result, Crop):
                self.notes.extend((result.picture.name, note) for note in result.notes)
                yield result
            else:
                self.leave_out(*result)
                self.unusable += 1

    def leave_out(self, picture: Picture, reason: str) -> None:
        self.left_out.append((picture.name, reason))
