"""Whether crops that a source calls aligned are so. A `.rec` of 112x112 may as well hold crops of plain boxes."""

from typing import NamedTuple

import numpy as np

from facemill.datasets.align import SIZE, TEMPLATE, similarity
from facemill.datasets.detection import Detector
from facemill.datasets.images import BadImage, decode
from facemill.datasets.sets import Dataset

SAMPLE = 64
# How far aligning again may move the template's points, in pixels. It moves those of aligned LFW and CFP by 2 to 3
# in the median, and those of box crops by 9 or more.
MOST_SHIFT = 5.5
MOST_MOVED = 0.25  # of the sample
# Detectors disagree on faces that are turned further than this:
LEAST_EYE_GAP = 0.6  # over the distance from eyes to mouth
MOST_NOSE_OFFSET = 0.3  # sideways from between the eyes, over their gap


class Sample(NamedTuple):
    faces: int
    moved: int  # of those, the ones that are frontal enough to judge by, and that aligning would move

    @property
    def is_aligned(self) -> bool:
        return self.moved <= MOST_MOVED * self.faces


def _shift(landmarks: np.ndarray) -> float | None:
    """How far aligning would move this face, or None if it is in profile."""
    eyes, nose, mouth = landmarks[:2], landmarks[2], landmarks[3:]
    across = eyes[1] - eyes[0]
    gap = np.linalg.norm(across)
    if gap <= LEAST_EYE_GAP * np.linalg.norm(mouth.mean(0) - eyes.mean(0)):
        return None
    if abs((nose - eyes.mean(0)) @ across / gap) > MOST_NOSE_OFFSET * gap:
        return None
    matrix, _ = similarity(landmarks)
    return float(np.linalg.norm(TEMPLATE @ matrix[:, :2].T + matrix[:, 2] - TEMPLATE, axis=1).mean())


def sample_crops(source: Dataset, detector: Detector) -> Sample | None:
    """Look at some of the images that would be kept as they are. None if the source has no such image."""
    spread = np.random.default_rng(0).choice(len(source), min(len(source), 64 * SAMPLE), replace=False).tolist()
    crops, shifts = 0, []
    for index in [index for index in spread if source.aligned(index)][:SAMPLE]:
        try:
            image = decode(source.read(index))
            if image.shape[:2] == SIZE:
                crops += 1
                shifts.append(_shift(detector.find(image).face.landmarks))
        except BadImage:
            continue
    moved = sum(shift is not None and shift > MOST_SHIFT for shift in shifts)
    return Sample(len(shifts), moved) if crops else None
