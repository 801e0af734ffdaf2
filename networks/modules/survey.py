"""Learning how a module behaves in training, from one pass forward and back."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from facemill.networks.base import Cost

IMAGES = 2


@dataclass(frozen=True)
class Survey:
    order: list[str]  # of all parameters: the later one's gradient is ready first, and those that got none lead
    overlaps: bool  # each gradient arrives in one piece, so it may be sent while the backward pass goes on
    channels_last: bool  # the module bears that memory layout, which is the fast one
    self_updated: list[str]  # parameters without a gradient that a pass changes, so they are buffers in all but name
    cost: Cost


def laid_out(values: Tensor, channels_last: bool) -> Tensor:
    """Images or filters in the memory layout that a module bears."""
    turned = channels_last and values.ndim == 4
    return values.contiguous(memory_format=torch.channels_last if turned else torch.contiguous_format)


def _forward(module: nn.Module, images: Tensor) -> tuple[Tensor, Cost]:
    """Multiplications are counted in convolutions and linear layers."""
    multiplications, saved = [0], {}
    weights = {
        each.untyped_storage().data_ptr()
        for each in module.state_dict(keep_vars=True).values()
        if torch.is_tensor(each)
    }

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        multiplications.append(output.numel() * layer.weight[0].numel())  # type: ignore[index]

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and (place := tensor.untyped_storage().data_ptr()) not in weights:
            saved[place] = tensor.untyped_storage().nbytes() // 4
        return tensor

    hooks = [each.register_forward_hook(count) for each in module.modules() if type(each) in (nn.Conv2d, nn.Linear)]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        embeddings = module(images)
    for hook in hooks:
        hook.remove()
    depthwise = any(isinstance(each, nn.Conv2d) and each.groups > 1 for each in module.modules())
    return embeddings, Cost(sum(multiplications) // IMAGES, sum(saved.values()) // IMAGES, depthwise)


def _leaves(output: Tensor) -> list[Tensor]:
    """All that a backward pass from `output` would give a gradient to."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def survey(module: nn.Module, images: Tensor, channels_last: bool) -> Survey:
    """Uses up the module: its buffers move, and it keeps the hooks."""
    parameters, arrivals = dict(module.named_parameters()), list[str]()
    module.train()
    for layer in module.modules():
        if isinstance(layer, nn.SyncBatchNorm):  # it would wait for the other ranks
            layer.eval()
    for name, parameter in parameters.items():
        parameter.data = laid_out(parameter.data, channels_last)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrivals.append(name))  # type: ignore[misc]
    buffers = {name: buffer.shape for name, buffer in module.state_dict().items() if torch.is_tensor(buffer)}
    fixed = {name: each.clone() for name, each in parameters.items() if not each.requires_grad}
    with torch.enable_grad():
        embeddings, cost = _forward(module, laid_out(images, channels_last))
        own = set(parameters.values())
        if strays := [leaf for leaf in _leaves(embeddings) if isinstance(leaf, nn.Parameter) and leaf not in own]:
            raise ValueError(
                f"it uses a parameter of the shape {tuple(strays[0].shape)} that is not among its own, so that could "
                "not be trained or saved. Keep layers in attributes or a ModuleList, not in a list or a closure"
            )
        if embeddings.requires_grad:
            embeddings.sum().backward()
    after = {name: buffer.shape for name, buffer in module.state_dict().items() if torch.is_tensor(buffer)}
    if changed := sorted({name for name, _ in after.items() ^ buffers.items()}):
        raise ValueError(f"a pass makes or resizes {changed[0]}, so it could not be saved and restored")
    self_updated = [name for name, values in fixed.items() if not torch.equal(module.get_parameter(name), values)]
    with torch.no_grad():
        module.eval()(laid_out(images, channels_last))
    counts = Counter(reversed(arrivals))
    order = [*(name for name in parameters if name not in counts), *counts]
    return Survey(order, max(counts.values(), default=1) == 1, channels_last, self_updated, cost)
