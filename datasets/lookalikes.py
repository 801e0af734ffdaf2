"""Finding a photo's crop among others although the two were cut a little differently, as by another detector."""

from collections.abc import Sequence

import cv2
import numpy as np

SIDE, THUMBNAIL, MARGIN = 56, 8, 10  # pixels
CANDIDATES = 5  # the nearest thumbnails, which get a closer look
# Of the fine detail, once one crop is laid over the other. On LFW and CFP, 99% of the crops of one photo reach 0.95,
# and the nearest of 1,400 strangers stays under 0.92.
LEAST_CORRELATION = 0.93
STEPS = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)


def _grey(image: np.ndarray) -> np.ndarray:
    small = cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _unit(values: np.ndarray) -> np.ndarray:
    centred = values.ravel() - values.mean()
    return centred / (np.linalg.norm(centred) + 1e-6)


def _thumbnail(grey: np.ndarray) -> np.ndarray:
    return _unit(cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA))


def _detail(grey: np.ndarray) -> np.ndarray:
    return _unit(cv2.GaussianBlur(grey, (0, 0), 0.7) - cv2.GaussianBlur(grey, (0, 0), 2))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of the middle of `first` with the part of `second` that fits it best."""
    middle = first[MARGIN:-MARGIN, MARGIN:-MARGIN]
    start = np.array([[1, 0, MARGIN], [0, 1, MARGIN]], np.float32)
    try:
        _, matrix = cv2.findTransformECC(middle, second, start, cv2.MOTION_AFFINE, STEPS)
    except cv2.error:  # no fit was found
        return 0.0
    laid_over = cv2.warpAffine(second, matrix, middle.shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return float(_detail(middle) @ _detail(laid_over))


class Lookalikes:
    def __init__(self, crops: Sequence[np.ndarray]) -> None:
        self._greys = [_grey(crop) for crop in crops]
        self._thumbnails = np.array([_thumbnail(grey) for grey in self._greys])

    def find(self, crop: np.ndarray) -> int | None:
        """The place of the crop that is of the same photo, if there is one."""
        grey = _grey(crop)
        nearest = np.argsort(-self._thumbnails @ _thumbnail(grey))[:CANDIDATES].tolist()
        correlation, place = max((_correlation(grey, self._greys[place]), place) for place in nearest)
        return place if correlation > LEAST_CORRELATION else None
