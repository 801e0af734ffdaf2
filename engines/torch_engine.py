"""The PyTorch engine."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from facemill.engines import torch_graph
from facemill.engines.arrays import Arrays
from facemill.engines.base import Backbone, Embedder, Engine, Execution, check_gpu
from facemill.engines.launch import Launch
from facemill.engines.torch_arrays import TorchArrays, compile_function
from facemill.engines.torch_backbone import TorchBackbone
from facemill.engines.torch_world import Distributed
from facemill.engines.world import World, joined
from facemill.errors import FacemillError
from facemill.networks.base import Model, Network, Weights
from facemill.networks.graph import Graph
from facemill.networks.modules.network import ModuleNetwork
from facemill.networks.modules.survey import laid_out

log = logging.getLogger(__name__)


class TorchEngine(Engine):
    name = "torch"
    arrays: TorchArrays

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        super().__init__(launch, threads, gpu if gpu is None else check_gpu(gpu, torch.cuda.device_count()))
        self.target = torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu)
        self._set_up(threads)
        self.arrays = TorchArrays(self.target)
        self.world = joined(self.name, lambda: Distributed(launch, gpu is not None)) if launch.size > 1 else World()

    def _set_up(self, threads: int) -> None:
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        if self.gpu is None:
            return
        self._undo.callback(
            torch.cuda.set_device, torch.cuda.current_device() if torch.cuda.is_initialized() else self.gpu
        )
        torch.cuda.set_device(self.target)
        self._undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(self.target), self.target)
        # fp32 means fp32: verification must not depend on the device.
        for name, value in {"benchmark": True, "allow_tf32": False}.items():
            self._undo.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)

    def precision(self, wanted: str) -> str:
        if self.gpu is None:
            fast = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
            return wanted if wanted != "auto" else "bf16" if fast else "fp32"
        fast = torch.cuda.get_device_capability(self.target)[0] >= 8
        if wanted == "bf16" and not fast:
            raise FacemillError(f"the {torch.cuda.get_device_name(self.target)} has no bf16. Use --precision fp16.")
        return wanted if wanted != "auto" else "bf16" if fast else "fp16"

    def backbone(self, model: Model[Network], execution: Execution) -> Backbone[Tensor]:
        return TorchBackbone(model, self.arrays, self.world, execution)

    def head_arrays(self, precision: str, compiled: bool = False) -> Arrays:
        # fp16 lacks the range for the probabilities of millions of classes.
        return TorchArrays(self.target, torch.bfloat16 if precision == "bf16" else torch.float32, compiled)

    def _inference(self, network: Network, weights: Weights) -> Callable[[Tensor], Tensor]:
        if isinstance(network, ModuleNetwork):
            module = network.build_on(self.target, weights).eval()
            return lambda images: module(network.feed(images))
        assert isinstance(network, Graph)
        tensors = {name: laid_out(torch.from_numpy(values).to(self.target), True) for name, values in weights.items()}
        steps = torch_graph.plan(network.nodes)
        return lambda images: torch_graph.run(steps, images, tensors)

    def _embedder(self, model: Model[Network], precision: str) -> Embedder:
        infer = self._inference(model.network, model.weights)

        def embed(images: np.ndarray) -> np.ndarray:
            batch = self.arrays.upload(self.stage(images))
            with torch.inference_mode(), torch_graph.autocast(self.target, precision):
                # Few enough to stay in cache. Under 16, one thread would run 1x1 convolutions without oneDNN.
                parts = batch.split(16) if self.gpu is None else [batch]
                return torch.cat([infer(part) for part in parts]).flatten(1).float().cpu().numpy()

        return embed

    def stage(self, images: np.ndarray) -> Tensor:
        batch = torch.from_numpy(images)
        if self.gpu is None:
            return batch
        with torch.cuda.device(self.target):  # the loader's threads start on GPU 0
            return batch.pin_memory()

    def worth_compiling(self, network: Network, multiplications: float) -> bool:
        # Compiling takes a minute or two and saves up to a third. These are the multiplications of about five minutes
        # on a CPU core in bf16, and of a quarter of an hour of IResNet on a recent GPU.
        enough = 3e13 * self.threads if self.gpu is None else 5e16
        # A depthwise network is bound by memory, and on a CPU its compiled BatchNorm is no faster than PyTorch's own.
        if multiplications <= enough or (network.cost.depthwise and self.gpu is None):
            return False
        try:  # it needs a compiler and Python's headers, and on a GPU Triton and compute capability 7
            compile_function(lambda x: x.exp() + 1, dynamic=False)(self.arrays.zeros(8))
        except Exception as error:
            log.warning("torch.compile does not work here, so the run is slower: %s", str(error).strip()[:300])
            return False
        return True

    def memory(self) -> int:
        return super().memory() if self.gpu is None else torch.cuda.get_device_properties(self.target).total_memory

    def peak_gpu_memory(self) -> int:
        return 0 if self.gpu is None else torch.cuda.max_memory_allocated(self.target)


start = TorchEngine
