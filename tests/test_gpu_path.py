"""What a GPU needs of a step, as far as a CPU can show it."""

import contextlib
import gc

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from facemill.default import NETWORKS
from facemill.engines import buckets, torch_capture
from facemill.engines.arrays import Update
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.torch_backbone import TorchBackbone
from facemill.engines.world import World
from facemill.networks import backbones
from facemill.settings import resolve
from facemill.training.centres import Centres
from facemill.training.recipe import plan
from facemill.training.setup import build_head
from facemill.training.trainer import Trainer


class Recording(TorchDispatchMode):
    """Every call that would launch a kernel, with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls, self.allocated = [], []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if "empty" in function.name():
            self.allocated.append(result)
        elif not function.is_view:
            self.calls.append((function, arguments, keywords or {}, result))
        return result


class OneOfEight(World):
    def all_gather(self, array):
        return torch.cat([array] * self.size)

    def reduce_scatter(self, array):
        return array.chunk(self.size)[self.rank]


@pytest.fixture
def step_without_data(monkeypatch):
    """Runs a step as rank 3 of 8 on the meta device, whose arrays hold nothing, so that any host read raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(TorchArrays, "sgd", lambda self, weight, velocity, gradient, update: weight.add_(gradient))
    torch.distributed.init_process_group("fake", rank=3, world_size=8, store=FakeStore())

    def step(network, **flags):
        settings, arrays, world = (
            resolve({"batch_size": 4, **flags}),
            TorchArrays(torch.device("meta")),
            OneOfEight(3, 8),
        )
        model = backbones.initialise(backbones.build(network, NETWORKS[network]), 0)
        backbone = TorchBackbone(model, None, arrays, 8, batch_size=4, precision="fp32", compiled=False)
        head = build_head(settings, 64, Centres(world.share(8000), NETWORKS[network], arrays), world)
        trainer = Trainer(backbone, head, plan(settings, 10**6, 8000, 8), settings, loss_scale=1024)
        images = torch.zeros((4, 112, 112, 3), dtype=torch.uint8, device="meta")
        with Recording() as whole:
            trainer.step([images], np.arange(0, 8000, 250)[None], seen=0)
        if trainer.error:
            raise trainer.error
        with Recording() as passes:
            backbone.backward(backbone.forward(images, 0), first=True, last=False)
        return whole.calls, passes.calls

    yield step
    torch.distributed.destroy_process_group()


def mixes_devices(call):
    _, arguments, keywords, _ = call
    tensors = [each for each in tree_leaves([arguments, keywords]) if torch.is_tensor(each) and each.ndim]
    return len({each.device for each in tensors}) > 1


@pytest.mark.parametrize(
    ("network", "flags", "budget"),
    [("r50", {}, 450), ("mbf", {"loss": "adaface", "sample_ratio": 0.1}, 360), ("tiny", {"loss": "cosface"}, 50)],
)
def test_a_step_stays_on_the_device_within_its_budget_of_calls(step_without_data, network, flags, budget):
    whole, passes = step_without_data(network, **flags)
    assert not [call[0] for call in whole if mixes_devices(call)]
    assert len(passes) <= budget and len(whole) - len(passes) <= 210


def test_a_host_read_in_a_step_is_seen(step_without_data, monkeypatch):
    monkeypatch.setattr(TorchArrays, "square_sum", lambda self, vector: vector.new_tensor([vector.sum().item()]))
    with pytest.raises(RuntimeError, match="meta"):
        step_without_data("tiny")


class Replay(Recording):
    """Stands in for a CUDA graph: the same calls on the same memory, and no Python in between."""

    def replay(self):
        with torch.no_grad():
            for function, arguments, keywords, result in self.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **keywords)), strict=True):
                    if torch.is_tensor(kept):
                        kept.copy_(new)


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Replay)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: Replay())
    monkeypatch.setattr(Replay, "wait", lambda self: None, raising=False)
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 20_000)


def small_backbone(captured):
    model = backbones.initialise(backbones.tiny(8, dropout=0.3), 0)
    backbone = TorchBackbone(
        model, None, TorchArrays(torch.device("cpu")), 2, batch_size=4, precision="fp32", compiled=False
    )
    if captured:
        batch = torch.zeros((4, 112, 112, 3), dtype=torch.uint8)
        backbone.passes = torch_capture.captured_if_sound(backbone.passes, batch, 8, len(backbone.buckets))
    return backbone


def test_replayed_passes_train_as_direct_ones_do(replays):
    trained = []
    for backbone in map(small_backbone, (False, True)):
        random = np.random.default_rng(0)
        for step in range(3):
            for part in range(2):
                images = torch.from_numpy(random.integers(0, 256, (4, 112, 112, 3), np.uint8))
                backbone.backward(backbone.forward(images, 2 * step + part) - 1, first=part == 0, last=part == 1)
            backbone.square_norm()
            backbone.update(Update(0.01, 0.9, 0, torch.ones(1), torch.zeros(1)))
        trained.append(backbone.weights())
    assert isinstance(backbone.passes, torch_capture.CapturedPasses) and len(backbone.buckets) > 1
    assert all((trained[0][name] == values).all() for name, values in trained[1].items())


def memory_from_outside(graphs):
    """Weak references to the memory that the graphs read and did not allocate themselves."""
    own, foreign = {StorageWeakRef(each.untyped_storage()) for graph in graphs for each in graph.allocated}, set()
    for _, arguments, keywords, result in (call for graph in graphs for call in graph.calls):
        read, written = (
            {
                StorageWeakRef(each.untyped_storage())
                for each in tree_leaves(part)
                if torch.is_tensor(each) and each.numel()
            }
            for part in ([arguments, keywords], result)
        )
        foreign |= read - own
        own |= written
    return foreign


def test_all_that_the_graphs_read_stays_allocated(replays):
    """A CUDA graph holds bare addresses, so it keeps nothing alive. The fixed scale of `fc1` is one such array."""
    backbone = small_backbone(captured=True)
    graphs = [backbone.passes.forward_graph, *(graph for graph, _ in backbone.passes.backward_graphs)]
    needed = memory_from_outside(graphs)
    for graph in graphs:
        graph.calls, graph.allocated = [], []
    gc.collect()
    assert len(needed) > 3 and not any(each.expired() for each in needed)


def test_a_capture_that_gives_other_results_is_not_used(replays, monkeypatch, caplog):
    monkeypatch.setattr(Replay, "replay", lambda self: None)
    assert not isinstance(small_backbone(captured=True).passes, torch_capture.CapturedPasses)
    assert "CUDA graphs are not used" in caplog.text
