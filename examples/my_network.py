"""facemill train --network examples/my_network.py:build"""

from torch import nn


def build(embedding_size: int) -> nn.Module:
    """The module gets float RGB from -1 to 1, as images x 3 x 112 x 112."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 4, stride=4), nn.GroupNorm(4, 16), nn.GELU()]
    for channels in (16, 32):
        layers += [nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.GroupNorm(4, 2 * channels), nn.GELU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(embedding_size), nn.BatchNorm1d(embedding_size))
