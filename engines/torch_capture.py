"""A network's passes as CUDA graphs. A replay launches its hundreds of kernels in one call of the interpreter.

The collectives stay outside the graphs, so each rank may decide alone whether it uses them.
"""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from facemill.engines.torch_blocks import Blocks, Gradient

log = logging.getLogger(__name__)
Result = TypeVar("Result")
TOLERANCE = 0.05  # cuDNN's sums have no fixed order, and half precision magnifies that; a stale result is off by 1


class CapturedBlocks:
    """Replays `blocks` on buffers of its own. Each result is overwritten by the next pass."""

    def __init__(self, blocks: Blocks, images: Tensor, gradient: Tensor, buckets: int) -> None:
        self.blocks = blocks  # a graph holds bare addresses, so whatever owns its constants must stay alive
        self.images, self.gradient = images, gradient
        self.pool = torch.cuda.graph_pool_handle()
        self.forward_graph, self.outputs = self._capture(lambda: blocks.forward(self.images))
        gradients = blocks.backward(self.gradient)
        self.backward_graphs = [self._capture(lambda: next(gradients)) for _ in range(buckets)]

    def _capture(self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        # The outer context puts the stream back if the capture fails, which the inner one then omits.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"),
        ):
            return graph, function()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        self.images.copy_(images)
        self.forward_graph.replay()
        return self.outputs

    def backward(self, gradient: Tensor) -> Iterator[Gradient]:
        self.gradient.copy_(gradient)
        for graph, result in self.backward_graphs:
            graph.replay()
            yield result

    def forget(self) -> None:
        """The graphs own their memory for good."""


def _trial(blocks: Blocks, images: Tensor, gradient: Tensor) -> list[Tensor]:
    torch.manual_seed(1)
    return [*blocks.forward(images), *(part for each in blocks.backward(gradient) for part in each)]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual.float() - expected.float()).norm() <= TOLERANCE * expected.float().norm())


def captured_if_sound(blocks: Blocks, images: Tensor, embedding_size: int, buckets: int) -> Blocks:
    """Graphs of `blocks` if they give the same results on a trial batch, else `blocks`. `images` is an empty batch."""
    torch.manual_seed(0)
    trial_images = torch.randint_like(images, 256)
    trial_gradient = torch.randn(len(images), embedding_size, device=images.device) / (len(images) * embedding_size)
    expected = _trial(blocks, trial_images, trial_gradient)  # this also compiles, and lets cuDNN choose its kernels
    try:
        captured = CapturedBlocks(blocks, images, torch.zeros_like(trial_gradient), buckets)
        if all(map(_agree, _trial(captured, trial_images, trial_gradient), expected)):
            return captured
        cause = "a trial step gave other results"
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
    blocks.forget()
    log.warning(
        "CUDA graphs are not used, so the run is slower: %s",
        cause,
        extra={"everywhere": True},
    )
    return blocks
