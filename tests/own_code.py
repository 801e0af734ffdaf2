"""Networks, margins, optimisers and augmentations that the tests bring, as a user would."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from facemill import Optimizer


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Smooth(nn.Module):
    """With frozen, unused and shared parameters. An image's embedding depends on nothing but the image."""

    def __init__(self, embedding_size, width=32):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.GroupNorm(2, 8), nn.GELU(), nn.Conv2d(8, 8, 1))
        self.stem[0].bias.requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.narrow = nn.Linear(8 * 7 * 7, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.blocks[2].linear.weight = self.blocks[0].linear.weight
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.out = nn.Linear(width, embedding_size)

    def forward(self, images):
        assert images.dtype == torch.float32
        return self.out(self.blocks(self.narrow(self.stem(images).flatten(1)))) * self.gain


class Wide(Smooth):
    """Large enough for several buckets."""

    def __init__(self, embedding_size):
        super().__init__(embedding_size, width=1600)


class Recomputed(Wide):
    """The older kind of checkpointing gives the shared weight its gradient in two parts."""

    def forward(self, images):
        x = self.narrow(self.stem(images).flatten(1))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.training else block(x)
        return self.out(x) * self.gain


class Awkward(Smooth):
    """Also with buffers of three types, chance from three generators, and a `view` that channels-last would break."""

    def __init__(self, embedding_size):
        super().__init__(embedding_size)
        self.norms = nn.Sequential(nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True), nn.Dropout(0.1))
        self.out = nn.utils.parametrizations.weight_norm(self.out)
        self.sometimes, self.last = Block(32), nn.BatchNorm1d(embedding_size)
        self.register_buffer("centre", torch.zeros(32))
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("kept", torch.arange(32) % 8 > 0)
        self.register_buffer("fixed", torch.randn(32), persistent=False)

    def forward(self, images):
        x = self.narrow(self.norms(self.stem(images)).view(images.shape[0], -1))
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
            self.calls += 1
            x = x * np.random.uniform(0.9, 1.1)
        if not self.training or random.random() < 0.5:
            x = self.sometimes(x)
        return self.last(self.out(self.blocks((x - self.centre) * self.kept + self.fixed)))


class Unexportable(Smooth):
    def forward(self, images):
        return super().forward(images) * (2 if images.mean() > 5 else 1)


def arcface(cosines):
    """As most PyTorch code has it, with a jump where the angle would pass pi."""
    sines = torch.sqrt(1 - cosines * cosines)
    return torch.where(cosines > -0.8776, cosines * 0.8776 - sines * 0.4794, cosines - 0.2397)


class PlainMomentum(Optimizer):
    slots = ("velocity",)

    def rule(self, math, weight, gradient, slots, update):
        slots["velocity"] = 0.9 * slots["velocity"] + (gradient + update.decay * weight)
        weight -= update.rate * slots["velocity"]


def noise(image, random):
    return image ^ random.integers(32, size=image.shape, dtype=np.uint8)


def global_noise(image):
    return image ^ np.uint8(int(torch.randint(8, ())) + random.randrange(8) + np.random.randint(8))


def of_the_fixture(embedding_size):
    """tests/fixtures/format-2/module was trained with it, so it must stay as it is."""
    return nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), nn.Linear(48, embedding_size), nn.BatchNorm1d(embedding_size))
