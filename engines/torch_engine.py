"""The PyTorch engine."""

import logging

import numpy as np
import torch
from torch import Tensor

from facemill.engines import torch_graph
from facemill.engines.arrays import Arrays
from facemill.engines.base import Backbone, Embedder, Engine, check_gpu
from facemill.engines.launch import Launch
from facemill.engines.torch_arrays import TorchArrays, compile_function
from facemill.engines.torch_backbone import TorchBackbone
from facemill.engines.torch_world import Distributed
from facemill.engines.world import World
from facemill.errors import FacemillError
from facemill.networks.graph import Graph, Model, Weights

log = logging.getLogger(__name__)


class TorchEngine(Engine):
    name = "torch"
    arrays: TorchArrays

    def __init__(self, launch: Launch, threads: int, gpu: int | None) -> None:
        super().__init__(launch, threads, gpu if gpu is None else check_gpu(gpu, torch.cuda.device_count()))
        self.target = torch.device("cpu") if gpu is None else torch.device("cuda", self.gpu)
        torch.set_num_threads(threads or torch.get_num_threads())
        if gpu is not None:
            torch.cuda.set_device(self.target)
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32: verification must not depend on the device
        self.arrays = TorchArrays(self.target)
        self.world = Distributed(launch, gpu is not None) if launch.size > 1 else World()

    def precision(self, wanted: str) -> str:
        if self.gpu is None:
            fast = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            return wanted if wanted != "auto" else "bf16" if fast else "fp32"
        fast = torch.cuda.get_device_capability(self.target)[0] >= 8
        if wanted == "bf16" and not fast:
            raise FacemillError(f"the {torch.cuda.get_device_name(self.target)} has no bf16. Use --precision fp16.")
        return wanted if wanted != "auto" else "bf16" if fast else "fp16"

    def backbone(
        self,
        model: Model,
        velocity: Weights | None,
        batch_size: int,
        precision: str,
        compiled: bool = False,
        captured: bool = True,
    ) -> Backbone:
        return TorchBackbone(
            model,
            velocity,
            self.arrays,
            self.world.size,
            batch_size=batch_size,
            precision=precision,
            compiled=compiled,
            captured=captured,
        )

    def head_arrays(self, precision: str, compiled: bool = False) -> Arrays:
        # fp16 lacks the range for the probabilities of millions of classes.
        return TorchArrays(self.target, torch.bfloat16 if precision == "bf16" else torch.float32, compiled)

    def _embedder(self, model: Model, precision: str) -> Embedder:
        graph = model.graph
        weights = {name: torch.from_numpy(value).to(self.target) for name, value in model.weights.items()}
        weights |= {k: v.contiguous(memory_format=torch.channels_last) for k, v in weights.items() if v.ndim == 4}
        steps = torch_graph.plan(graph.nodes)

        def embed(images: np.ndarray) -> np.ndarray:
            batch = self.arrays.upload(self.stage(images))
            with torch.inference_mode(), torch_graph.autocast(self.target, precision):
                # Few enough to stay in cache. Under 16, one thread would run 1x1 convolutions without oneDNN.
                parts = batch.split(16) if self.gpu is None else [batch]
                outputs = [torch_graph.run(steps, part, weights) for part in parts]
                return torch.cat(outputs).flatten(1).float().cpu().numpy()

        return embed

    def stage(self, images: np.ndarray) -> Tensor:
        batch = torch.from_numpy(images)
        if self.gpu is None:
            return batch
        with torch.cuda.device(self.target):  # the loader's threads start on GPU 0
            return batch.pin_memory()

    def worth_compiling(self, graph: Graph, multiplications: float) -> bool:
        # Compiling takes a minute or two and saves up to a third. These are the multiplications of about five minutes
        # on a CPU core in bf16, and of a quarter of an hour of IResNet on a recent GPU.
        enough = 3e13 * self.threads if self.gpu is None else 5e16
        # A depthwise network is bound by memory, and on a CPU its compiled BatchNorm is no faster than PyTorch's own.
        depthwise = any(node.attrs.get("num_group", 1) > 1 for node in graph.nodes)
        if multiplications <= enough or (depthwise and self.gpu is None):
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
