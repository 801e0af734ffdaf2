"""A module's Passes. Its parameters are views of the buckets, and hooks tell when a bucket's gradient is whole."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from facemill.engines.base import Backbone, Execution
from facemill.engines.buckets import Bucket
from facemill.engines.torch_arrays import TorchArrays, compile_function
from facemill.engines.torch_graph import autocast
from facemill.networks.base import Weights
from facemill.networks.modules.network import ModuleNetwork


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost parts that stand in a list or a sequence beside others of their class, and are no single layer."""
    listed = isinstance(module, nn.Sequential | nn.ModuleList)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        if inner := list(_repeated_blocks(child)):
            yield from inner
        elif listed and kinds[type(child)] > 1 and any(child.children()) and not isinstance(child, nn.ModuleList):
            yield child


def _compile(module: nn.Module) -> None:
    """Block by block, so that depth adds no time to compile, and a block's gradients arrive as it ends."""
    for part in dict.fromkeys(_repeated_blocks(module)) or [module]:
        part.forward = compile_function(part.forward, dynamic=False)


class Buffers:
    """Some of a module's buffers, of one type, and a flat copy of them as of the latest step that counted."""

    def __init__(self, module: nn.Module, names: list[str], kept: Tensor | None = None) -> None:
        self.names = names
        self.places = [(module.get_submodule(owner), leaf) for owner, _, leaf in (n.rpartition(".") for n in names)]
        self.sizes = [buffer.numel() for buffer in self._working()]
        self.kept = torch.cat(self._working()) if kept is None else kept[: sum(self.sizes)]

    def _working(self) -> list[Tensor]:
        """Looked up each time, since a module may replace a buffer and not change it in place."""
        buffers = [getattr(owner, leaf) for owner, leaf in self.places]
        for buffer in buffers:
            if not buffer.is_contiguous():
                buffer.data = buffer.data.contiguous()
        return [buffer.detach().view(-1) for buffer in buffers]

    def settle(self, skip: Tensor) -> None:
        working = self._working()
        torch.where(skip > 0, self.kept, torch.cat(working).to(self.kept.dtype), out=self.kept)
        if all(buffer.dtype == self.kept.dtype for buffer in working):
            torch.split_with_sizes_copy(self.kept, self.sizes, out=working)
        else:  # one was replaced under autocast
            for (owner, leaf), values in zip(self.places, self.kept.split(self.sizes), strict=True):
                setattr(owner, leaf, values.clone().view(getattr(owner, leaf).shape))


class ModulePasses:
    random = True

    def __init__(
        self,
        backbone: Backbone[Tensor],
        network: ModuleNetwork,
        weights: Weights,
        arrays: TorchArrays,
        execution: Execution,
    ) -> None:
        self.network, self.buckets, self.arrays, self.precision = network, backbone.buckets, arrays, execution.precision
        self.module = network.build_on(arrays.device, weights).train().requires_grad_(False)
        for name, part in self.module.named_modules():
            if f"{name}.running_mean" in network.frozen:
                part.training = False
        self.parameters = dict(self.module.named_parameters())
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for index, bucket in enumerate(self.buckets):
            for name, view in bucket.layout.views(bucket.weight).items():
                self._adopt(self.parameters[name], view, index)
        of_type = defaultdict(list)
        for name in network.counters:
            of_type[weights[name].dtype].append(name)
        self.counter_groups = [Buffers(self.module, names) for names in of_type.values()]
        self.statistics = [Buffers(self.module, network.statistics, backbone.statistics)] if network.statistics else []
        if execution.compiled:
            _compile(self.module)
        self.unused: set[str] = set()
        self._output: Tensor | None = None
        self._awaited: list[int] = []  # for each bucket that is not yet delivered, the gradients that it lacks
        self._deliver: Callable[[Bucket[Tensor]], None] = lambda _: None

    def _adopt(self, parameter: nn.Parameter, view: Tensor, bucket: int) -> None:
        parameter.data = view
        parameter.requires_grad_()
        self._views.append((parameter, view))
        if len(self.buckets) > 1 and self.network.survey.overlaps:
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def _take_back_parameters(self) -> None:
        """A module may give a parameter other memory, as with `weight.data = weight.data.clamp(-1, 1)`."""
        for parameter, view in self._views:
            if parameter.data_ptr() != view.data_ptr():
                view.copy_(parameter.data)
                parameter.data = view

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.precision):
            self._output = self.module(self.network.feed(images))
        assert self._output is not None
        return self._output.detach().float()

    def _arrived(self, bucket: int, _: Tensor) -> None:
        if bucket >= len(self._awaited):
            raise RuntimeError("a parameter's gradient came in several parts, which it did not in the trial pass")
        self._awaited[bucket] -= 1
        while self._awaited and self._awaited[-1] == 0:
            self._deliver_next()

    def _deliver_next(self) -> None:
        self._awaited.pop()
        self._deliver(self.buckets[len(self._awaited)])

    def _collect(self, bucket: Bucket[Tensor], add: bool) -> None:
        """Move the gradients into the bucket. After them comes a 1 for each parameter that has one."""
        parts, used = [], []
        for name, size in zip(bucket.layout.shapes, bucket.layout.sizes, strict=True):
            gradient, self.parameters[name].grad = self.parameters[name].grad, None
            used.append(gradient is not None)
            if gradient is None:
                self.unused.add(name)
                parts.append(self.arrays.zeros(size))
            else:
                dense = gradient.to_dense()
                parts.append((dense.permute(0, 2, 3, 1) if name in bucket.layout.turned else dense).reshape(-1))
        parts.append(self.arrays.array(np.array(used, np.float32)))
        if add:
            bucket.summed.add_(torch.cat(parts))
        else:
            torch.cat(parts, out=bucket.summed)

    def backward(self, gradient: Tensor, add: bool, done: Callable[[], None]) -> None:
        def deliver(bucket: Bucket[Tensor]) -> None:
            self._collect(bucket, add)
            done()

        output, self._output = self._output, None
        assert output is not None
        self._awaited, self._deliver = [len(bucket.layout.shapes) for bucket in self.buckets], deliver
        if not add:
            self.unused = set()
        if output.requires_grad:
            output.backward(gradient.to(output.dtype))
        while self._awaited:
            self._deliver_next()
        self._take_back_parameters()

    def forget(self) -> None:
        self._take_back_parameters()
        self._output = None
        self.module.zero_grad()

    def settle(self, skip: Tensor) -> None:
        for group in (*self.statistics, *self.counter_groups):
            group.settle(skip)

    def set_counters(self, buffers: Weights) -> None:
        for group in self.counter_groups:
            group.kept.copy_(torch.from_numpy(np.concatenate([buffers[name].ravel() for name in group.names])))

    def counters(self) -> Weights:
        shapes = self.network.weight_shapes
        return {
            name: values.cpu().numpy().reshape(shapes[name]).copy()
            for group in self.counter_groups
            for name, values in zip(group.names, group.kept.split(group.sizes), strict=True)
        }
