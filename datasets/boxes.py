"""Face boxes in lists, which come as two corners, as a corner and a size, or as a middle and a size."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facemill.errors import FacemillError

# What a title may call each number of a box, in lower case and without separators or a prefix such as `bbox_`.
ROLES = {
    "left": "x x0 x1 xmin minx left l",
    "top": "y y0 y1 ymin miny top t",
    "right": "x2 xmax maxx right r",
    "bottom": "y2 ymax maxy bottom b",
    "width": "w width",
    "height": "h height",
    "middle x": "cx xc xcenter centerx xcentre centrex",
    "middle y": "cy yc ycenter centery ycentre centrey",
}
ROLE_OF = {word: role for role, words in ROLES.items() for word in words.split()}
CORNERS = ("left", "top", "right", "bottom")
FORMS = ({*CORNERS}, {"left", "top", "width", "height"}, {"middle x", "middle y", "width", "height"})
MOST_OBLONG = 2.2  # a face's longer side over its shorter one
MOST_ODD = 0.1  # the share of a list's boxes that may fit no face before the whole list is in doubt


class BoxForm(NamedTuple):
    roles: tuple[str, ...]  # of the four columns

    def corners(self, numbers: Sequence[float]) -> tuple[float, ...]:
        """Left, top, right and bottom."""
        box = dict(zip(self.roles, numbers, strict=True))
        if "middle x" in box:
            box["left"], box["top"] = box["middle x"] - box["width"] / 2, box["middle y"] - box["height"] / 2
        if "width" in box:
            box["right"], box["bottom"] = box["left"] + box["width"], box["top"] + box["height"]
        return tuple(box[role] for role in CORNERS)


def _bare(title: str) -> str:
    return re.sub(r"^(face|b?box|bb|rect)+|px$", "", re.sub(r"[\W_]", "", title.lower()))


def role_of(title: str) -> str:
    """Which number of a box a column's title names, or ""."""
    return ROLE_OF.get(_bare(title), "")


def box_form(titles: Sequence[Sequence[str]]) -> BoxForm:
    """The form that a title's last four columns name. Without such a title, it is InsightFace's: two corners."""
    for title in reversed(titles):
        words = [_bare(name) for name in title[-4:]]
        if {"x0", "y0", "x1", "y1"} == set(words):
            words = [{"x1": "x2", "y1": "y2"}.get(word, word) for word in words]
        roles = tuple(map(role_of, words))
        if set(roles) in FORMS:
            return BoxForm(roles)
    return BoxForm(CORNERS)


def check_boxes(path: Path, images: np.ndarray, boxes: np.ndarray, name: Callable[[int], str]) -> None:
    """Refuse a list in which many boxes, as they were read, fit no face: it has another form than it seems to."""
    given = boxes.any(axis=1)  # four zeros stand for no box
    sides = boxes[:, 2:] - boxes[:, :2]
    shorter, longer = sides.min(axis=1), sides.max(axis=1)
    odd = given & ((shorter < 2) | (longer > MOST_OBLONG * shorter))
    if odd.sum() > MOST_ODD * given.sum():
        first = int(odd.argmax())
        raise FacemillError(
            f"{path}: {odd.sum():,} of its {given.sum():,} boxes have no face's shape as they were read; that of "
            f"{name(int(images[first]))} is {sides[first, 0]:g} by {sides[first, 1]:g} pixels. Name the columns in a "
            "title line that ends in 'x y w h' or in 'left top right bottom', and give them in pixels."
        )
