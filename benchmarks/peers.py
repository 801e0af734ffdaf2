"""Drives a copy of InsightFace through its own modules. The copy must already run on this machine."""

import itertools
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import click
import numpy as np

ORIGINAL, ARCFACE_TORCH = "recognition/partial_fc/mxnet", "recognition/arcface_torch"


@click.command()
@click.argument("peer", type=click.Choice(["original", "arcface_torch"]))
@click.argument("work", type=click.Choice(["train", "head", "loader", "verify"]))
@click.argument("passed_on", nargs=-1)
@click.option("--copy", type=Path)
@click.option("--dataset", type=Path)
@click.option("--folder", type=Path)
@click.option("--network", default="r50")
@click.option("--classes", default=0)
@click.option("--ratio", default=1.0)
@click.option("--batch", default=128)
@click.option("--images", default=0)
def main(peer: str, work: str, copy: Path, **given: Any) -> None:
    vars(np).setdefault("bool", bool)
    os.chdir(copy / (ORIGINAL if peer == "original" else ARCFACE_TORCH))
    sys.path[0] = os.getcwd()
    (original if peer == "original" else arcface_torch)(work, types.SimpleNamespace(**given))


def original(work: str, given: Any) -> None:
    if work == "verify":
        sys.argv[1:] = given.passed_on
        runpy.run_path("evaluation/verification.py", run_name="__main__")
        return
    import default

    config = default.config
    default.generate_config("arcface", "webface", "r50")
    default.generate_config = lambda *_: None
    config.rec, config.val_targets, config.frequent = f"{given.dataset}/train.rec", [], 1
    config.num_layers, config.num_classes = int(given.network[1:]), given.classes
    config.batch_size, config.sample_ratio = given.batch, given.ratio
    import train_memory as peer

    if work == "train":
        sys.argv[1:] = ["--models-root", str(given.folder)]
        peer.train_net()
    elif work == "loader":
        batches = peer.FaceImageIter(given.batch, (3, 112, 112), config.rec, shuffle=True, rand_mirror=True)
        for step in itertools.count():
            batches.reset()
            for batch in itertools.islice(batches, given.images // given.batch):
                batch.data[0].wait_to_read()
            print(f"Iter:{step}")
    else:
        mx = peer.mx
        peer.hvd.init()
        bank = peer.MemoryBank(
            num_sample=int(given.classes * given.ratio), num_local=given.classes, rank=0, local_rank=0,
            embedding_size=512, prefix=".", gpu=True,
        )  # fmt: skip
        optimiser = peer.MemoryBankSGDOptimizer(None, 1 / given.batch)
        module = peer.SampleDistributeModule(
            mx.sym.var("data"), peer.MarginLoss((1.0, 0.5, 0.0), 64.0, 512), bank, optimiser
        )
        module.memory_lr, embeddings = 0.1, mx.nd.random.normal(shape=(given.batch, 512))
        for step in itertools.count():
            labels = mx.nd.random.randint(0, given.classes, (given.batch,))
            (module.backward if given.ratio == 1 else module.backward_sample)(embeddings, labels)
            mx.nd.waitall()
            print(f"Iter:{step}")


def arcface_torch(work: str, given: Any) -> None:
    import torch
    import train_v2 as peer

    if work == "train":
        values = {"rec": str(given.dataset), "output": str(given.folder), "network": given.network, "val_targets": []}
        values |= {"num_classes": given.classes, "batch_size": given.batch, "frequent": 1, "num_workers": 1}
        values |= {"num_image": 10**6, "num_epoch": 1, "warmup_epoch": 0, "fp16": torch.cuda.is_available()}
        if given.network.startswith("vit"):  # as in its published configs
            values |= {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.1, "sample_rate": 0.3}
            values |= {"network": f"{given.network}_dp005_mask0", "margin_list": (1.0, 0.0, 0.4)}
        sys.modules["configs.timed"] = types.SimpleNamespace(config=values)
        peer.main(types.SimpleNamespace(config="configs/timed"))
        return
    head = peer.PartialFC_V2(peer.CombinedMarginLoss(64, 1.0, 0.5, 0.0), 512, given.classes, given.ratio, False)
    optimiser = torch.optim.SGD(head.parameters(), 0.1, 0.9, weight_decay=5e-4)
    embeddings = torch.randn(given.batch, 512, requires_grad=True)
    for step in itertools.count():
        head(embeddings, torch.randint(given.classes, (given.batch,))).backward()
        optimiser.step()
        optimiser.zero_grad()
        print(f"Iter:{step}")


if __name__ == "__main__":
    main()
