"""Refusing a model that gives all faces the same embedding.

A network that has trained for a few steps can look the same: its BatchNorm statistics still lag, so little of the
picture reaches the output. But its embeddings are also far shorter than a final BatchNorm will make them, where those
of a run that blew up are long; and its running variances have not had time to fall far from 1, where those of a run
whose weights withered are near 0.
"""

import logging

import numpy as np

from facemill.datasets.images import Size, fit
from facemill.datasets.synthetic import draw_face
from facemill.engines.base import Embedder
from facemill.errors import FacemillError
from facemill.evaluation.embedding import lengths, unit
from facemill.networks.base import Model, Network
from facemill.networks.graph import Graph
from facemill.networks.pixels import FLAGS, Convention
from facemill.terminal import printable

log = logging.getLogger(__name__)
PROBES = 4
# Of the radius. Working models have 0.3 to 1.
IDENTICAL = 3e-7  # float32's rounding
COLLAPSED = 0.02  # every cosine is above 0.999
NARROW = 0.05  # no pair is as far apart as verification's first threshold
YOUNG_COMPONENT = 0.5  # the root mean square of an embedding's numbers, which a final BatchNorm brings to 1
YOUNG_VARIANCE = 1e-3  # at BatchNorm's usual momentum, a running variance needs 65 steps to fall from 1 to this


class Collapsed(FacemillError):
    pass


def probe_faces(size: Size) -> np.ndarray:
    """Drawn faces of different people."""
    return np.stack([fit(draw_face(person, 0), size, resize=True) for person in range(PROBES)])


def _radius(raw: np.ndarray) -> float:
    """How far a unit embedding lies from the mean of them all, at most."""
    directions = unit(raw.astype(np.float64))
    return float(lengths(directions - directions.mean(0)).max())


def _running_variances(model: Model[Network]) -> list[np.ndarray]:
    if isinstance(model.network, Graph):
        return [model.weights[node.statistics[1]] for node in model.network.nodes if node.statistics]
    return [model.weights[name] for name in model.network.statistics if name.endswith("running_var")]


def _may_be_young(raw: np.ndarray, model: Model[Network] | None) -> bool:
    if np.allclose(lengths(raw), 1, atol=1e-3):  # normalised, so the length says nothing
        return False
    variances = _running_variances(model) if model else []
    short = lengths(raw).max() < YOUNG_COMPONENT * np.sqrt(raw.shape[1])
    return bool(short) and all(each.max() > YOUNG_VARIANCE for each in variances)


def check_distinguishes(
    embed: Embedder, size: Size, name: str, convention: Convention, model: Model[Network] | None = None
) -> np.ndarray:
    """The raw embeddings of `probe_faces`. Raises Collapsed unless they differ. `model` is what `embed` runs."""
    try:  # one at a time: an engine would pad later single images to the size of this batch
        raw = np.concatenate([embed(face[None]) for face in probe_faces(size)])
    except RuntimeError as error:  # both engines' errors
        raise FacemillError(f"{name} cannot be run: {str(error).strip()[-300:]}") from None
    if not np.isfinite(raw).all():
        raise Collapsed(f"{name} gives embeddings that are not finite, so it is of no use.")
    if _radius(raw) < (IDENTICAL if _may_be_young(raw, model) else COLLAPSED):
        cause = "Its training has collapsed, most often from too high a learning rate"
        if not (convention.scales_itself and convention.is_raw):
            cause += f", or its input is not {convention.described}: see {FLAGS}"
        raise Collapsed(f"{name} gives all faces the same embedding, so it can tell no one apart. {cause}.")
    if _radius(raw) < NARROW:
        log.warning(
            "%s gives nearly the same embedding to all faces, as a network does after only a few steps of training, "
            "so expect scores at chance",
            printable(name),
        )
    return raw
