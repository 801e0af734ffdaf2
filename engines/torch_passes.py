"""What the PyTorch backbone asks of a network, of either kind."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from facemill.networks.base import Weights


class Passes(Protocol):
    """They read the backbone's buckets, and write their gradients. None of them waits for the device."""

    random: bool  # a pass may draw from the global generators
    unused: set[str]  # the parameters that got no gradient in one of this step's passes

    def forward(self, images: Tensor) -> Tensor:
        """The float32 embeddings of uint8 NHWC images. It moves the working copy of the buffers."""

    def backward(self, gradient: Tensor, add: bool, done: Callable[[], None]) -> None:
        """Write or `add` each bucket's gradient, from the last bucket to the first, and call `done` after each."""

    def forget(self) -> None:
        """Let go of what the latest forward pass kept, since no backward pass will follow."""

    def settle(self, skip: Tensor) -> None:
        """Copy the working buffers to the backbone's or, if `skip`, the other way."""

    def set_counters(self, buffers: Weights) -> None: ...

    def counters(self) -> Weights: ...
