"""Parts of Facemill that no command runs alone. Each prints `Iter:N` after a step, for the harness to time."""

import itertools
import json
import os
import time
from pathlib import Path

import click
import inputs
import numpy as np
import psutil

from facemill import engines
from facemill.datasets.loader import Loader, Stream
from facemill.datasets.sources import open_dataset
from facemill.engines.arrays import Update
from facemill.evaluation import templates
from facemill.settings import resolve
from facemill.training.assembly import build_head
from facemill.training.centres import Centres
from facemill.training.extensions import load_extensions
from facemill.training.objective import Step
from facemill.training.sampling import Sampler
from facemill.training.setup import open_run


@click.group()
def main() -> None:
    pass


@main.command()
@click.option("--engine")
@click.option("--classes", type=int)
@click.option("--ratio", type=float)
@click.option("--batch", type=int)
@click.option("--size", default=512)
@click.option("--precision", default="auto")
@click.option("--settings", "given", default="{}", help="Of the loss and the optimiser, as JSON.")
def head(engine: str, classes: int, ratio: float, batch: int, size: int, precision: str, given: str) -> None:
    settings = resolve(json.loads(given))
    extensions = load_extensions(settings, {}, ["."])
    runner = engines.start(engine)
    arrays, random = runner.head_arrays(runner.precision(precision)), np.random.default_rng(0)
    centres = Centres(range(classes), size, arrays, slots=extensions.optimizer.slots, per_class=settings.sub_centres)
    centres.randomise(0, runner.threads)
    softmax = build_head(settings, extensions, 64, centres, runner.world)
    embeddings = arrays.array(random.standard_normal((batch, size), np.float32))
    sampler, upcoming = Sampler(centres.owned, ratio, seed=0, rank=0), random.integers(classes, size=(1, batch))
    one = arrays.zeros(1) + 1
    for step in itertools.count():
        labels, upcoming = upcoming, random.integers(classes, size=(1, batch))
        rows = sampler.draw(labels, step).rows
        sampler.expect(upcoming, step + 1)
        softmax.begin(Step(labels, rows=rows))
        _, figures = softmax.differentiate(embeddings, 0)
        softmax.update(Update(0.1, 5e-4, count=one + step, divisor=one, skip=arrays.zeros(1)))
        print(f"Iter:{step}", arrays.numpy(figures["loss"]))


@main.command()
@click.option("--dataset", type=Path)
@click.option("--images", type=int)
def loader(dataset: Path, images: int) -> None:
    workers = min(8, len(os.sched_getaffinity(0)))
    batches = Loader(Stream(open_dataset(dataset), 0, (112, 112)), 0, 128, workers=workers)
    for step in itertools.count():
        for _ in range(images // 128):
            next(batches)
        print(f"Iter:{step}")


@main.command()
@click.option("--folder", type=Path)
@click.option("--engine")
@click.option("--classes", type=int)
def checkpoint(folder: Path, engine: str, classes: int) -> None:
    """Prints the time of a save and of a resume, and the memory that each needs beyond training's."""
    import threading

    from facemill.callbacks.checkpoints import Checkpoints

    flags = {"dataset": "100w", "num_classes": classes, "network": "tiny", "embedding_size": 512, "batch_size": 8}
    settings = resolve(flags | {"sample_ratio": 0.01, "models_root": str(folder), "save_every": 1, "engine": engine})
    process, samples = psutil.Process(), []

    def sample() -> None:
        while True:
            samples.append(process.memory_info().rss)
            time.sleep(0.01)

    threading.Thread(target=sample, daemon=True).start()
    started = time.perf_counter()
    with open_run(settings) as run:
        if run.resumed:
            extra = (max(samples) - samples[-1]) / 1e9
            print(f"rank {run.world.rank} resume {time.perf_counter() - started:.3f} s {extra:.3f} GB")
        else:
            saver = Checkpoints()
            saver.start(run)
            run.stepper.advance()
            samples[:], started = [process.memory_info().rss], time.perf_counter()
            saver.after_step(run)
            stalled = time.perf_counter() - started
            saver.finish(run)
            seconds, extra = time.perf_counter() - started, (max(samples) - samples[0]) / 1e9
            print(f"rank {run.world.rank} save {seconds:.3f} s {extra:.3f} GB, of which training waits {stalled:.3f} s")


@main.command()
@click.option("--folder", type=Path)
def ijb(folder: Path) -> None:
    """Reading the protocol, pooling and scoring, with random embeddings."""
    protocol, random = templates.read_protocol(folder, "IJBC"), np.random.default_rng(0)
    sums = protocol.empty_sums(512)
    for indexes in np.array_split(np.arange(len(protocol.names)), len(protocol.names) // 64):
        protocol.pool(sums, indexes.tolist(), random.random((len(indexes), 512), np.float32) - 0.5)
    print(templates.true_accept_rates(templates.score_pairs(sums, protocol.pairs), protocol.same))


@main.command("all-pairs")
@click.option("--images", type=int)
def all_pairs(images: int) -> None:
    """The threshold to deploy with its intervals, on random embeddings of ten images a person."""
    from facemill.evaluation.deploying import Protocol
    from facemill.evaluation.pairings import AllPairs

    people = np.arange(images) // 10
    vectors = np.concatenate([inputs.embeddings(part) for part in np.array_split(people, images // 1000)])
    print("measuring")
    print("measured", Protocol(AllPairs(people)).measure(vectors).figures())


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1)
def clean(arguments: tuple[str, ...]) -> None:
    """The whole command on `inputs.noisy_list`, with random embeddings in place of decoding and the network."""
    from facemill.cleaning.prints import BLOCK, Images, Printer
    from facemill.commands.clean import command

    def embed(printer: Printer, _: Images, indexes: np.ndarray) -> np.ndarray:
        block = np.zeros(BLOCK, printer.type)
        filled, random = block[: len(indexes)], np.random.default_rng(indexes[0])
        filled["vector"], filled["length"] = inputs.embeddings(indexes // 10), 1 + random.random(len(indexes))
        filled["thumbnail"] = random.integers(256, size=filled["thumbnail"].shape, dtype=np.uint8)
        return block

    Printer._embed = embed
    command.main(arguments, standalone_mode=False)


@main.command("no-waiting")
@click.option("--folder", type=Path)
def no_waiting(folder: Path) -> None:
    """Fails if a step that does not log makes the host wait for the GPU."""
    import torch

    flags = {"dataset": "100w", "num_classes": 5000, "sample_ratio": 0.2, "network": "tiny", "loss": "adaface"}
    with open_run(resolve(flags | {"models_root": str(folder), "log_every": 100, "engine": "torch"})) as run:
        for step in range(10):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            run.stepper.advance()


if __name__ == "__main__":
    main()
