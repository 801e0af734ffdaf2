"""A model of timm's with a face network's last layers."""

import torch
from torch import Tensor, nn

from facemill.errors import FacemillError, unknown
from facemill.networks.module_files import TIMM, Spec


def _create(spec: Spec, pretrained: bool) -> nn.Module:
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # the second from a torchvision that was built for another PyTorch
        raise FacemillError(f"{spec.name} needs timm, which cannot load ({error}). Run pip install timm.") from None
    name = spec.name.removeprefix(TIMM)
    architecture, _, tag = name.partition(".")
    if architecture not in timm.list_models():  # so no file can name a repository or a folder
        raise unknown("timm model", architecture, timm.list_models(), listed=False)
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise unknown("timm weights", name, tagged or [architecture])
    options: dict[str, object] = {"drop_path_rate": spec.drop_path} if spec.drop_path else {}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = spec.image_size
    try:
        return timm.create_model(name, pretrained=pretrained and bool(tag), num_classes=0, **options)
    except Exception as error:  # the hub's errors, and each architecture's own
        raise FacemillError(f"timm cannot make {name}: {error}") from None


class TimmNetwork(nn.Module):
    """In an aligned face every place has its meaning, so the features are flattened where a classifier pools them.

    A name with a tag, such as resnet18.a1_in1k, asks for those weights. They are fetched only if `pretrained`.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, spec: Spec, pretrained: bool) -> None:
        super().__init__()
        self.body = _create(spec, pretrained)
        config = getattr(self.body, "pretrained_cfg", {})
        mean, deviation = (torch.tensor(config.get(key, [0.5] * 3)).view(-1, 1, 1) for key in ("mean", "std"))
        self.register_buffer("scale", 0.5 / deviation)  # from pixels of -1 to 1, to those that the model is made for
        self.register_buffer("shift", (0.5 - mean) / deviation)
        with torch.no_grad():
            features = self.eval()._features(torch.zeros(1, 3, *spec.image_size)).shape[1]
        self.embedding = nn.Sequential(
            nn.Dropout(spec.dropout),
            nn.Linear(features, spec.embedding_size, bias=False),
            nn.BatchNorm1d(spec.embedding_size),
        )

    def _features(self, images: Tensor) -> Tensor:
        return self.body.forward_features(images * self.scale + self.shift).flatten(1)  # type: ignore[operator]

    def forward(self, images: Tensor) -> Tensor:
        features = self._features(images)
        with torch.autocast(images.device.type, enabled=False):  # the embedding is worth full precision
            return self.embedding(features.float())
