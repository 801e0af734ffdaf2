"""The model that a fine-tune starts from."""

import logging
from contextlib import suppress
from pathlib import Path

from facemill.default import LOSSES, Settings
from facemill.errors import FacemillError, some
from facemill.evaluation.models import ModelSource, find_model
from facemill.networks import backbones
from facemill.networks.base import Model, Network
from facemill.networks.checkpoint import assemble
from facemill.networks.graph import Graph
from facemill.networks.module_files import module_path
from facemill.networks.pixels import PixelOptions
from facemill.networks.saving import Building, module_of
from facemill.settings import complete, is_module, is_own

log = logging.getLogger(__name__)


def find_pretrained(spec: str, settings: Settings) -> ModelSource:
    pixels = PixelOptions.parse(settings.input_mean, settings.input_std, settings.bgr)
    return find_model(spec, settings.image_size, pixels)


def _with_network_in(source: ModelSource, settings: Settings) -> Settings | None:
    """The run folder's name has the loss that the network implies, but not the network, which is known only here."""
    with suppress(FacemillError, OSError):
        if (spec := source.module_spec) and is_module(name := spec.name) and not is_own(name):
            loss = complete(settings.typed | {"network": name}).loss
            root = complete(settings.typed | {"loss": loss}).models_root
            return complete(settings.typed | {"network": name, "models_root": root})
    return None


def with_its_network(settings: Settings) -> Settings:
    """As if --network were given for a pretrained ViT or timm model, since that decides the engine and the recipe."""
    if not settings.pretrained or settings.network:
        return settings
    with suppress(FacemillError, OSError):
        return _with_network_in(find_pretrained(settings.pretrained, settings), settings) or settings
    for loss in LOSSES:  # a resume does not need the pretrained model
        root = complete({"loss": loss} | settings.typed).models_root
        path = module_path(Path(root) / "model_average")
        found = _with_network_in(ModelSource(path), settings) if path.exists() else None
        if found and found.models_root == root:
            return found
    return settings


def _check_graph(name: str, graph: Graph, model: Model[Network], path: Path) -> None:
    named = backbones.build(name, graph.embedding_size)
    assemble(named, model.weights, path)
    for_input = {name for node in graph.nodes if node.frozen for name in node.params}
    if extra := model.weights.keys() - named.weight_shapes.keys() - for_input:
        raise FacemillError(f"It also has: {some(sorted(extra), 30)}.")


def _check_network(name: str, model: Model[Network], path: Path) -> None:
    if not isinstance(model.network, Graph):
        spec = module_of(model.network).spec
        if not (is_own(name) if spec.own else spec.name == name):  # the user's own has had its weights compared
            raise FacemillError(f"It is a {spec.name}.")
    elif is_module(name):
        raise FacemillError("It is a graph.")
    else:
        _check_graph(name, model.network, model, path)


def load_pretrained(settings: Settings, building: Building) -> Model[Network]:
    """The model with its own network. A --network or --embedding-size beside it must agree with it."""
    source = find_pretrained(str(settings.pretrained), settings)
    model, convention = source.read(building)
    log.info("Model input: %s", convention)
    size = model.network.embedding_size
    if settings.embedding_size not in (None, size):
        raise FacemillError(f"{source.path} has embeddings of {size}, not --embedding-size {settings.embedding_size}")
    if settings.network:
        try:
            _check_network(settings.network, model, source.path)
        except FacemillError as error:
            raise FacemillError(
                f"the pretrained model is no {settings.network}; leave --network out. {error}"
            ) from None
    if broken := model.not_finite():
        raise FacemillError(f"{source.path} has weights that are not finite: {some(broken)}")
    return model
