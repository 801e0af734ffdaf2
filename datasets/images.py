"""Encoded images to RGB arrays, and back."""

import io
import os
import stat
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from facemill.errors import FacemillError

MAX_PIXELS = 1 << 26
MAX_BYTES = 256 << 20
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF")
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, PGM, TIFF, AVIF or HEIC"
FIRST_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".pgm", ".ppm")  # all that 0.1 read
EXTENSIONS = (*FIRST_EXTENSIONS, ".tif", ".tiff", ".avif", ".heic", ".heif", ".hif")
Size = tuple[int, int]  # height, width

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the stricter limit
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about tags, and with no file's name


class BadImage(FacemillError):
    """An image that cannot be used. The message is the cause; whoever catches it knows the name."""


class WrongSize(BadImage):
    pass


class Unreadable(BadImage):
    """The bytes could not be had at all, which says more about the disk than about the image."""


def _open_at_once(path: str, flags: int) -> int:
    """A plain open of a named pipe waits for a writer, perhaps for ever."""
    return os.open(path, flags | os.O_NONBLOCK)


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0, opener=_open_at_once) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadImage("not a file, but a pipe or a device")
            if status.st_size > MAX_BYTES:
                raise BadImage(f"the file is over the limit of {MAX_BYTES >> 20} MB")
            return file.read()
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None


@cache
def _load_heic_codec() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise FacemillError("HEIC photos need a codec. Install it with: pip install pillow-heif") from None
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _open(data: bytes) -> Image.Image:
    """The image with its header read, and none of its pixels."""
    if data[4:8] != b"ftyp":  # the container of AVIF and HEIC, which goes on with the brands that it follows
        return Image.open(io.BytesIO(data), formats=FORMATS)
    brands = data[8 : min(256, int.from_bytes(data[:4]))]
    if b"avif" in brands or b"avis" in brands:
        return Image.open(io.BytesIO(data), formats=["AVIF"])
    _load_heic_codec()
    return Image.open(io.BytesIO(data), formats=["HEIF"])


def is_plain_jpeg(data: bytes) -> bool:
    """Whether this is a JPEG with no EXIF block, so that every decoder shows it the same way up."""
    return data[:2] == b"\xff\xd8" and data.find(b"Exif\0\0", 0, 1 << 17) < 0


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What makes the image upright. Pillow's own function also rewrites the EXIF block, and fails on sloppy ones."""
    how = Image.Transpose
    turns = (how.FLIP_LEFT_RIGHT, how.ROTATE_180, how.FLIP_TOP_BOTTOM, how.TRANSPOSE, how.ROTATE_270, how.TRANSVERSE)
    return dict(enumerate((*turns, how.ROTATE_90), 2)).get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _decode_plain(data: bytes, wanted: Callable[[Size], bool], **how: Any) -> np.ndarray | None:
    """Twice as fast as Pillow on a face crop, and it leaves the interpreter to other threads. None if it cannot."""
    if is_plain_jpeg(data):
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            if wanted((height, width)) and colours not in ("CMYK", "YCCK"):
                return simplejpeg.decode_jpeg(data, **how)
        except ValueError as error:
            if "Premature end" in str(error) or "premature end" in str(error):
                raise BadImage("the JPEG is cut off") from None
    return None


def is_sound_jpeg(data: bytes, size: Size) -> bool:
    """Whether this is a whole, plain JPEG of `size`. A grey thumbnail reads all the data at half the cost."""
    return _decode_plain(data, lambda found: found == size, colorspace="GRAY", min_width=1, min_height=1) is not None


def decode(data: bytes) -> np.ndarray:
    """Upright RGB, 8 bits a channel. The size is checked before any pixel is decoded."""
    if (pixels := _decode_plain(data, lambda size: size[0] * size[1] <= MAX_PIXELS)) is not None:
        return pixels
    try:
        image = _open(data)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode == "F" or (image.format, image.mode) == ("TIFF", "I"):
            raise BadImage("its pixels are signed or of 32 bits, so black and white are not known")
        image.load()  # first, because loading a TIFF turns it and drops the tag
        if (turn := _turn(image)) is not None:
            image = image.transpose(turn)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            return cv2.cvtColor((np.asarray(image) >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB)
        return np.array(image.convert("RGBA" if image.mode == "P" else image.mode).convert("RGB"))
    except Image.DecompressionBombError:
        raise BadImage(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"not a {FORMAT_NAMES} image") from None
    except FacemillError:
        raise
    except Exception as error:  # Pillow raises many kinds on damaged data
        raise BadImage(f"damaged image: {error}") from None


def fit(image: np.ndarray, size: Size, resize: bool) -> np.ndarray:
    """The image at `size`. Another size may be a photo that needs aligning, so it is scaled only if asked."""
    if image.shape[:2] == size:
        return image
    if not resize:
        raise WrongSize(f"the image is {image.shape[1]}x{image.shape[0]}, not {size[1]}x{size[0]}")
    shrinking = image.shape[0] > size[0]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def is_portable(data: bytes) -> bool:
    """Whether any trainer's decoder sees in this usable image what `decode` does, so that it can be copied."""
    if is_plain_jpeg(data) and b"Adobe" not in data[:4096]:  # Adobe's marker comes with CMYK
        return True
    image = _open(data)
    return image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L") and _turn(image) is None


def sheet(images: Sequence[np.ndarray], columns: int, captions: Sequence[str] = ()) -> np.ndarray:
    """Images of one size in a grid, each with its caption, if any, below it."""
    cells = [
        cv2.copyMakeBorder(x, 2, 18 if captions else 2, 2, 2, cv2.BORDER_CONSTANT, value=(255,) * 3) for x in images
    ]
    for cell, caption in zip(cells, captions, strict=False):
        cv2.putText(cell, caption, (4, len(cell) - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0), 1, cv2.LINE_AA)
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % columns)
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def encode(image: np.ndarray, quality: int = 95) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, colorsubsampling="444")
