"""HTML pages that need no other file, and in which users' text stays text."""

import base64
from importlib import resources

import jinja2
import numpy as np

from facemill.datasets.images import encode
from facemill.terminal import printable


def data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def face_uri(face: np.ndarray) -> str:
    return data_uri("jpeg", encode(face, 80))


def resource(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


def render_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": "{:.2%}".format, "cosine": "{:.3f}".format, "count": "{:,}".format}
    environment.filters["text"] = printable
    return environment.from_string(template).render(style=resource("facemill.evaluation", "pages.css"), **values)
