"""The YuNet face detector: fetching its file, and running it on one picture."""

import hashlib
import threading
from pathlib import Path

import cv2
import numpy as np

from facemill.errors import FacemillError

REPOSITORY = "opencv/face_detection_yunet"
REVISION = "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
FILE_NAME = "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
LEAST_SCORE = 0.6
LEAST_SIDE = 64  # a smaller picture is padded to this

# The columns of a detection.
CORNER, EXTENT, LANDMARKS, SCORE = slice(0, 2), slice(2, 4), slice(4, 14), 14


def fetch_detector() -> Path:
    """The published file, from the hub's cache if it is there and whole."""
    from huggingface_hub import hf_hub_download

    source = f"the face detector {FILE_NAME} from huggingface.co/{REPOSITORY}"
    remedy = "Download it by hand and pass --detector FILE."
    for again in (False, True):
        try:
            path = Path(hf_hub_download(REPOSITORY, FILE_NAME, revision=REVISION, force_download=again))
        except Exception as error:  # the client raises many kinds, for the network, the hub and the cache
            raise FacemillError(f"cannot fetch {source} ({type(error).__name__}). {remedy}") from None
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        if checksum == SHA256:
            return path
    raise FacemillError(f"{source} has the SHA-256 checksum {checksum}, not {SHA256}, so it is not used. {remedy}")


class YuNet:
    """The file is fetched when the first picture needs it, and each thread has its own copy of the network."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._of_thread = threading.local()

    def detect(self, image: np.ndarray, role: str) -> np.ndarray:
        """A row for each face in an RGB picture.

        OpenCV plans a network anew whenever its input changes size, so each `role` keeps a network of its own.
        """
        with self._lock:
            self._path = self._path or fetch_detector()
        below, right = (max(0, LEAST_SIDE - side) for side in image.shape[:2])
        padded = cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_CONSTANT)
        size = padded.shape[1::-1]
        networks = vars(self._of_thread)
        try:
            if role not in networks:
                networks[role] = cv2.FaceDetectorYN.create(str(self._path), "", size, LEAST_SCORE)
            networks[role].setInputSize(size)
            _, rows = networks[role].detect(cv2.cvtColor(padded, cv2.COLOR_RGB2BGR))
        except cv2.error as error:
            raise FacemillError(f"{self._path} is not a YuNet model that OpenCV can run: {error.err}") from None
        if rows is None:
            return np.zeros((0, SCORE + 1), np.float32)
        return rows[np.isfinite(rows).all(1) & (rows[:, EXTENT] >= 1).all(1)]
