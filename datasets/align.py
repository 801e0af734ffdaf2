"""Warping a photo's face to the template that models are trained on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from facemill.datasets.detection import Detector
from facemill.datasets.images import BadImage, Size, fit
from facemill.errors import FacemillError
from facemill.terminal import printable

SIZE = (112, 112)
# Eyes, nose tip and mouth corners, from left to right in the picture.
TEMPLATE = np.array(
    [(38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041)]
)
ALIASING_SCALE = 0.4  # a warp that shrinks a face more than this skips pixels
CONTESTED = "another face was nearly as dominant"


def similarity(landmarks: np.ndarray, size: Size = SIZE) -> tuple[np.ndarray, float]:
    """The least-squares rotation, scale and shift onto the template as a 2x3 matrix, and the error that remains."""
    template = TEMPLATE * size[0] / SIZE[0] + ((size[1] - size[0]) / 2, 0)
    source, target = (points.astype(np.float64) @ (1, 1j) for points in (landmarks, template))
    centred = source - source.mean()
    if not np.isfinite(source).all() or np.vdot(centred, centred).real < 1e-6:
        raise BadImage("its landmarks are all at one point")
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    matrix = np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])
    return matrix, float(np.abs(factor * source + shift - target).mean())


def as_points(numbers: np.ndarray) -> np.ndarray:
    """Ten numbers from a list as five points. Lists have either x y pairs, or all x and then all y."""
    return min(numbers.reshape(5, 2), numbers.reshape(2, 5).T, key=lambda points: similarity(points)[1])


def warp(image: np.ndarray, landmarks: np.ndarray, size: Size = SIZE, *, smooth: bool = True) -> np.ndarray:
    """The aligned face. With `smooth`, a large face is blurred as it is shrunk, so that it does not alias."""
    matrix, _ = similarity(landmarks, size)
    while smooth and np.hypot(*matrix[0, :2]) < ALIASING_SCALE and min(image.shape[:2]) > 1:
        image = cv2.pyrDown(image)
        matrix[:, :2] *= 2
    return cv2.warpAffine(image, matrix, size[::-1])


class Crop(NamedTuple):
    pixels: np.ndarray
    turned: int = 0  # the degrees anticlockwise that made the face upright: 0, 90, 180 or 270
    contested: bool = False  # another face was nearly as dominant, so this may be the wrong person


class Remarks:
    """The photos whose crops a person should look at. Threads may add to it."""

    def __init__(self) -> None:
        self.turned: dict[str, int] = {}
        self.contested: set[str] = set()

    def add(self, name: str, crop: Crop) -> None:
        if crop.turned:
            self.turned[name] = crop.turned
        if crop.contested:
            self.contested.add(name)

    def lines(self) -> Iterator[str]:
        """For the screen, a line for each remark."""
        for name in sorted(self.contested):
            yield f"{printable(name)}: {CONTESTED}"
        for name, degrees in sorted(self.turned.items()):
            yield f"{printable(name)}: turned {degrees} degrees anticlockwise"


class Cropper:
    """Brings a picture to a model's size: by aligning it, by scaling it, or only if it has that size already."""

    def __init__(self, align: bool = False, detector: Path | None = None, resize: bool = False, size: Size = SIZE):
        if detector and not align:
            raise FacemillError("--detector is used only with --align")
        self.align, self.resize, self.size = align, resize, size
        self._detector = Detector(detector)

    def __call__(self, image: np.ndarray, marks: np.ndarray | None = None, aligned: bool = False) -> np.ndarray:
        return self.crop(image, marks, aligned).pixels

    def crop(self, image: np.ndarray, marks: np.ndarray | None = None, aligned: bool = False) -> Crop:
        """Its pixels are `image` itself if that is right as it is. `marks` and `aligned` are what a list says of it."""
        if not self.align or (aligned and image.shape[:2] == self.size):
            return Crop(fit(image, self.size, self.resize))
        if marks is not None and len(marks) == 10:
            return Crop(warp(image, as_points(marks), self.size))
        left = top = 0
        searched = image
        if marks is not None and marks.any():  # a box: the wanted face need not be the picture's dominant one
            margin = (marks[2:] - marks[:2]) / 4
            left, top, right, bottom = np.r_[marks[:2] - margin, marks[2:] + margin].clip(0).astype(int).tolist()
            searched = image[top:bottom, left:right]
            if not searched.size:
                raise BadImage("its box holds none of the picture")
        face, contested = self._detector.find(searched)
        return Crop(warp(image, face.landmarks + np.array([left, top]), self.size), 90 * face.turn, contested)
