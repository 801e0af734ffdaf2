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
from facemill.engines.base import Execution
from facemill.engines.torch_arrays import TorchArrays
from facemill.engines.torch_backbone import TorchBackbone
from facemill.engines.torch_world import Distributed
from facemill.engines.world import World
from facemill.networks import backbones
from facemill.networks.module_files import Spec
from facemill.networks.modules.factories import new_model
from facemill.settings import is_module, resolve
from facemill.training.assembly import assemble_trainer, build_head
from facemill.training.centres import Centres
from facemill.training.extensions import load_extensions
from facemill.training.recipe import plan
from facemill.training.state import Parts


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


class OneOfEight(Distributed):
    def __init__(self):
        World.__init__(self, 3, 8)
        self.group = None

    def all_gather(self, array):
        return torch.cat([array] * self.size)

    def reduce_scatter(self, array):
        return array.chunk(self.size)[self.rank]


def fused_kernel(self, weight, gradient, *_):
    """The meta device has none."""
    weight.add_(gradient)
    return True


@pytest.fixture
def step_without_data(monkeypatch):
    """Runs a step as rank 3 of 8 on the meta device, whose arrays hold nothing, so that any host read raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(TorchArrays, "sgd", fused_kernel)
    monkeypatch.setattr(TorchArrays, "adamw", fused_kernel)
    torch.distributed.init_process_group("fake", rank=3, world_size=8, store=FakeStore())

    def step(network, **flags):
        settings = resolve({"batch_size": 4, "network": network, "loss_scale": 1024, **flags})
        arrays, world, size = TorchArrays(torch.device("meta")), OneOfEight(), NETWORKS[network]
        extensions = load_extensions(settings, {}, ["."])
        if is_module(network):
            model = new_model(Spec(network, size, drop_path=0.1))
        else:
            model = backbones.initialise(backbones.build(network, size), 0)
        backbone = TorchBackbone(model, arrays, world, Execution(4))
        slots = extensions.optimizer.slots
        centres = Centres(world.share(8000), size, arrays, slots=slots, per_class=settings.sub_centres)
        head = build_head(settings, extensions, 64, centres, world)
        trainer = assemble_trainer(settings, backbone, head, plan(settings, 10**6, 8000, 8), Parts({}), "fp32")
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
    ("network", "flags", "of_passes", "of_the_rest"),
    [
        ("r50", {}, 450, 220),
        ("mbf", {"loss": "adaface", "sample_ratio": 0.1}, 360, 220),
        ("tiny", {"loss": "cosface"}, 50, 220),
        ("tiny", {"loss": "curricularface", "sub_centres": 3, "interclass_filter": 0.4, "ema": 0.9}, 50, 370),
        ("tiny", {"loss": "own_code:arcface", "optimizer": "own_code:PlainMomentum"}, 50, 220),
        ("vit_t", {}, 770, 220),
    ],
)
def test_a_step_stays_on_the_device_within_its_budget_of_calls(
    step_without_data, network, flags, of_passes, of_the_rest
):
    whole, passes = step_without_data(network, **flags)
    assert not [call[0] for call in whole if mixes_devices(call)]
    assert len(passes) <= of_passes and len(whole) - len(passes) <= of_the_rest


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
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 20_000)


def small_backbone(captured):
    model = backbones.initialise(backbones.tiny(8, dropout=0.3), 0)
    backbone = TorchBackbone(model, TorchArrays(torch.device("cpu")), World(0, 2), Execution(4))
    if captured:
        batch, passes = torch.zeros((4, 112, 112, 3), dtype=torch.uint8), backbone.passes
        passes.blocks = torch_capture.captured_if_sound(passes.blocks, batch, 8, len(backbone.buckets))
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
            for bucket in backbone.buckets:
                bucket.weight -= 0.01 * bucket.gradient
            backbone.settle(torch.zeros(1))
        trained.append(backbone.weights())
    assert isinstance(backbone.passes.blocks, torch_capture.CapturedBlocks) and len(backbone.buckets) > 1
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
    graphs = [backbone.passes.blocks.forward_graph, *(graph for graph, _ in backbone.passes.blocks.backward_graphs)]
    needed = memory_from_outside(graphs)
    for graph in graphs:
        graph.calls, graph.allocated = [], []
    gc.collect()
    assert len(needed) > 3 and not any(each.expired() for each in needed)


def test_a_capture_that_gives_other_results_is_not_used(replays, monkeypatch, caplog):
    monkeypatch.setattr(Replay, "replay", lambda self: None)
    assert not isinstance(small_backbone(captured=True).passes.blocks, torch_capture.CapturedBlocks)
    assert "CUDA graphs are not used" in caplog.text
