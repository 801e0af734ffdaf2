"""Baselines written the usual way: eager NCHW PyTorch, in fp16 on a GPU, and MXNet's Module with its own PReLU."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np

from facemill.datasets.sources import open_dataset
from facemill.default import NETWORKS
from facemill.networks import backbones
from facemill.networks.graph import INPUT, Graph
from facemill.networks.symbol import to_json


@click.group()
def main() -> None:
    pass


def _modules(graph: Graph) -> tuple[Any, Callable[[Any], Any]]:
    from torch import nn

    layers = nn.ModuleDict()
    for node in (node for node in graph.nodes if node.params):
        before, attrs = graph.shapes[node.inputs[0]], node.attrs
        if node.op == "Convolution":
            shape = (attrs[key] for key in ("num_filter", "kernel", "stride", "pad", "dilate", "num_group"))
            layers[node.name] = nn.Conv2d(before[0], *shape, bias=False)
        elif node.op == "FullyConnected":
            layers[node.name] = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(before), attrs["num_hidden"]))
        else:
            layers[node.name] = (nn.PReLU if node.is_prelu else nn.BatchNorm2d if before[1:] else nn.BatchNorm1d)(
                before[0]
            )

    def forward(images: Any) -> Any:
        values = {INPUT: images}
        for node in graph.nodes:  # the images come scaled, so the two scalar nodes pass them on
            x, *more = (values[name] for name in node.inputs)
            values[node.name] = layers[node.name](x) if node.params else x + more[0] if more else x
        return values[graph.output]

    return layers, forward


@main.command("torch")
@click.option("--network", help="Without one, the head alone.")
@click.option("--classes", type=int)
@click.option("--ratio", default=1.0)
@click.option("--batch", type=int)
@click.option("--size", default=512)
@click.option("--every", default=1)
def eager(network: str | None, classes: int, ratio: float, batch: int, size: int, every: int) -> None:
    import torch
    from torch.nn import functional

    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")  # not the default device, whose hook would slow every call
    torch.backends.cudnn.benchmark = True
    size = NETWORKS[network] if network else size
    layers, forward = _modules(backbones.build(network, size)) if network else (torch.nn.PReLU(), lambda x: x + 0)
    layers.to(device)
    inputs = torch.randn((batch, 3, 112, 112) if network else (batch, size), device=device, requires_grad=not network)
    centres = torch.randn(classes, size, device=device).mul_(0.01).requires_grad_()
    optimiser = torch.optim.SGD([*layers.parameters(), centres], 0.1, 0.9, weight_decay=5e-4)
    scaler, rows = torch.amp.GradScaler(device.type, enabled=gpu), torch.arange(batch, device=device)
    for step in itertools.count():
        labels, used = torch.randint(classes, (batch,), device=device), centres
        if ratio < 1:
            priority = torch.rand(classes, device=device).index_fill_(0, labels, 2)
            chosen = priority.topk(max(batch, int(classes * ratio))).indices.sort().values
            labels, used = torch.searchsorted(chosen, labels), centres[chosen]
        with torch.autocast(device.type, enabled=gpu):
            cosines = functional.linear(functional.normalize(forward(inputs)), functional.normalize(used))
        cosines = cosines.float().clamp(-0.9999, 0.9999)
        cosines[rows, labels] = (cosines[rows, labels].acos() + 0.5).cos()
        loss = functional.cross_entropy(64 * cosines, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 5)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        if step % every == 0:
            print(f"Iter:{step}", loss.item())


@main.command()
@click.option("--network")
@click.option("--batch", type=int)
def mxnet(network: str, batch: int) -> None:
    """The backbone alone."""
    vars(np).setdefault("bool", bool)
    import mxnet as mx

    model = backbones.initialise(backbones.build(network, NETWORKS[network]), 0)
    weights = {name: mx.nd.array(value) for name, value in model.weights.items()}
    module = mx.mod.Module(mx.sym.load_json(to_json(model.network)), label_names=None)
    images = mx.nd.random.uniform(0, 255, (batch, 3, 112, 112))
    module.bind([(INPUT, images.shape)])
    module.set_params(weights, weights, allow_extra=True)
    module.init_optimizer(optimizer_params={"learning_rate": 0.01, "momentum": 0.9})
    for step in itertools.count():
        module.forward(mx.io.DataBatch([images]), is_train=True)
        module.backward([mx.nd.random.normal(0, 0.01, (batch, NETWORKS[network]))])
        module.update()
        mx.nd.waitall()
        print(f"Iter:{step}")


@main.command()
@click.option("--photos")
@click.option("--folder", type=Path)
def pack(photos: str, folder: Path) -> None:
    """MXNet's im2rec, as InsightFace's guide to custom data has it run."""
    import os
    import runpy
    import sys

    vars(np).setdefault("bool", bool)
    for flags in (["--list", "--recursive"], ["--num-thread", str(len(os.sched_getaffinity(0))), "--quality", "100"]):
        sys.argv[1:] = [*flags, str(folder / "train"), photos]
        runpy.run_module("mxnet.tools.im2rec", run_name="__main__")


@main.command()
@click.option("--dataset", type=Path)
@click.option("--images", type=int)
def loader(dataset: Path, images: int) -> None:
    """A DataLoader whose workers decode with Pillow and normalise to float32."""
    import io
    import os

    import torch
    from PIL import Image

    source = open_dataset(dataset)

    class Faces(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 10**7

        def __getitem__(self, index: int) -> Any:
            pixels = torch.tensor(np.asarray(Image.open(io.BytesIO(source.read(index * 7919 % len(source))))))
            return (pixels.flip(1) if index % 2 else pixels).permute(2, 0, 1) / 127.5 - 1

    workers = min(8, len(os.sched_getaffinity(0)))
    for count, _ in enumerate(torch.utils.data.DataLoader(Faces(), 128, num_workers=workers), 1):
        if count % (images // 128) == 0:
            print(f"Iter:{count}")


if __name__ == "__main__":
    main()
