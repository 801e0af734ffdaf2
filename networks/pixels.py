"""What a model file expects of its pixels, and building that into a graph so that it takes RGB from 0 to 255."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facemill.errors import FacemillError
from facemill.networks.base import Model, Weights
from facemill.networks.graph import INPUT, Graph, Node
from facemill.terminal import printable

log = logging.getLogger(__name__)
Triple = tuple[float, float, float]  # for red, green and blue
Numbers = float | str | Sequence[float]
LUMA = (0.299, 0.587, 0.114)  # grey from red, green and blue, as OpenCV and Pillow make it
LARGEST = 1e4  # of a mean or a deviation; the reciprocal is the smallest deviation
FLAGS = "--input-mean, --input-std and --bgr"
ASSUMED = f"assumed, as the file does not say; see {FLAGS}"


def triple(value: Numbers, what: str, positive: bool = False) -> Triple:
    """One number or three, also as text such as `123.7,116.3,103.5` or `[0, 0, 0]`."""
    try:
        numbers = np.array(value.strip(" []()").split(",") if isinstance(value, str) else value, float).ravel()
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    least = 1 / LARGEST if positive else -LARGEST
    if len(numbers) not in (1, 3) or not ((least <= numbers) & (numbers <= LARGEST)).all():
        kind = "number above 0" if positive else "number"
        raise FacemillError(f"{what} must be one {kind} in pixel units, or three for R,G,B, not {str(value)[:80]!r}")
    red, green, blue = np.broadcast_to(numbers, 3).tolist()
    return red, green, blue


def _spelled(values: Triple) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else "[{:g}, {:g}, {:g}]".format(*values)


@dataclass(frozen=True)
class Convention:
    """The file is fed (x - mean) / std for pixels x from 0 to 255. Both are in R, G, B order, even with `bgr`."""

    basis: str  # how this is known
    mean: Triple = (0.0, 0.0, 0.0)
    std: Triple = (1.0, 1.0, 1.0)
    bgr: bool = False
    grey: bool = False
    scales_itself: bool = False

    @classmethod
    def uniform(cls, basis: str, mean: float, std: float) -> "Convention":
        return cls(basis, (mean, mean, mean), (std, std, std))

    @property
    def is_raw(self) -> bool:
        return self.mean == (0, 0, 0) and self.std == (1, 1, 1)

    @property
    def is_uniform(self) -> bool:
        return len(set(self.mean)) == len(set(self.std)) == 1

    @property
    def described(self) -> str:
        colours = "grey" if self.grey else "BGR" if self.bgr else "RGB"
        scaling = "from 0 to 255" if self.is_raw else f"as (x - {_spelled(self.mean)}) / {_spelled(self.std)}"
        return f"{colours} {scaling}"

    def __str__(self) -> str:
        return f"{self.described} ({self.basis})"

    def feed(self, images: np.ndarray) -> np.ndarray:
        """uint8 RGB images, NHWC, as the file takes them. They stay NHWC, and uint8 if nothing changes their values."""
        if not self.is_raw:
            images = (images - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        if self.grey:
            return images @ np.array(LUMA, np.float32)[:, None]
        return images[..., ::-1] if self.bgr else images


SCALES_ITSELF = Convention("as the file scales its input itself", scales_itself=True)


@dataclass(frozen=True)
class PixelOptions:
    """What the user says of a model's input. None leaves that part to the file."""

    mean: Triple | None = None
    std: Triple | None = None
    bgr: bool | None = None

    @classmethod
    def parse(cls, mean: Numbers | None = None, std: Numbers | None = None, bgr: bool | None = None) -> "PixelOptions":
        return cls(
            None if mean is None else triple(mean, "--input-mean"),
            None if std is None else triple(std, "--input-std", positive=True),
            bgr,
        )

    def over(self, found: Convention, source: Path) -> Convention:
        """What was `found` of the file `source`, with whatever the user gave in its place."""
        parts = {"mean": self.mean, "deviation": self.std, "colour order": self.bgr}
        given = [name for name, value in parts.items() if value is not None]
        if not given:
            return found
        rest = "" if self.mean and self.std else f"; the rest {found.basis}"
        convention = Convention(
            basis=f"{', '.join(given)} as given{rest}",
            mean=self.mean or found.mean,
            std=self.std or found.std,
            bgr=found.bgr if self.bgr is None else self.bgr,
            grey=found.grey,
        )
        if convention.grey and (convention.bgr or not convention.is_uniform):
            raise FacemillError(f"{source} takes grey images, so it has one mean, one deviation and no colour order")
        if max(convention.std) < 1 and max(map(abs, convention.mean)) <= 1:
            raise FacemillError(
                f"--input-mean and --input-std are in pixel units, 0 to 255, but {_spelled(convention.mean)} and "
                f"{_spelled(convention.std)} look like those for pixels from 0 to 1. Multiply them by 255."
            )
        if found.scales_itself and not convention.is_raw:
            log.warning("%s scales its input itself, so with these options it is scaled twice", printable(source))
        return convention


def _unused(name: str, graph: Graph) -> str:
    taken = {each for node in graph.nodes for each in (node.name, *node.params)}
    while not taken.isdisjoint((name, f"{name}_weight", f"{name}_bias")):
        name += "_"
    return name


def input_layers(graph: Graph, convention: Convention) -> Model[Graph]:
    """The graph behind nodes that turn RGB from 0 to 255 into what it takes, with the weights of those nodes alone.

    Scalar nodes remove the mean and deviation that the channels share. Whatever else is needed, for each channel,
    for their order or for grey, is one 1x1 convolution that training leaves alone.
    """
    nodes: list[Node] = []
    weights: Weights = {}
    last = INPUT
    shared_mean, shared_std = convention.mean[1], convention.std[1]
    if not convention.is_raw:
        centred, last = _unused("_minusscalar0", graph), _unused("_mulscalar0", graph)
        nodes.append(Node("_minus_scalar", centred, (INPUT,), attrs={"scalar": shared_mean}))
        nodes.append(Node("_mul_scalar", last, (centred,), attrs={"scalar": 1 / shared_std}))
    if convention.grey or convention.bgr or not convention.is_uniform:
        mixing = np.array([LUMA]) if convention.grey else np.eye(3)[::-1] if convention.bgr else np.eye(3)
        matrix = mixing * shared_std / np.array(convention.std)
        bias = mixing @ ((shared_mean - np.array(convention.mean)) / convention.std)
        name = _unused("input_colours", graph)
        weights = {
            f"{name}_weight": matrix[..., None, None].astype(np.float32),
            f"{name}_bias": bias.astype(np.float32),
        }
        nodes.append(Node("Convolution", name, (last,), tuple(weights), {"num_filter": len(matrix)}, frozen=True))
        last = name
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(last if name == INPUT else name for name in node.inputs)))
    return Model(replace(graph, nodes=tuple(nodes)), weights)


def graph_convention(graph: Graph, grey: bool) -> Convention:
    """MXNet graphs take raw pixels, and most begin by scaling them."""
    first = next((node for node in graph.nodes if node.op != "_copy"), graph.nodes[0])
    if first.op == "BatchNorm" or "scalar" in first.attrs or first.frozen:
        return replace(SCALES_ITSELF, grey=grey)
    return Convention(ASSUMED, grey=grey)
