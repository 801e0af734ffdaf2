"""Time Facemill through its commands, beside its peers in the same run."""

import json
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, product
from pathlib import Path
from typing import Any

import click
import inputs
from harness import CORES, HERE, Line, Timing, facemill, measure, mpirun, script

from facemill.engines.choice import gpus, installed
from facemill.networks.backbones import IRESNET_UNITS
from facemill.terminal import table

PEER_OF = {"mxnet": "original", "torch": "arcface_torch"}
CLASSES = 10_575
GROUPS: dict[str, Callable[["Bench"], None]] = {}


def group(function: Callable[["Bench"], None]) -> Callable[["Bench"], None]:
    GROUPS[function.__name__] = function
    return function


@dataclass
class Bench:
    root: Path
    copy: Path | None
    steps: int
    batch: int
    engines: list[str]
    networks: list[str]
    ranks: list[int]
    sizes: list[int]  # 0 is the small input of each group, and 1 the large one
    rows: list[dict[str, Any]] = field(default_factory=list)
    numbers: Any = field(default_factory=count)

    def fresh(self) -> Path:
        return self.root / f"out{next(self.numbers)}"

    def pick(self, *choices: Any) -> list[Any]:
        return [choices[size] for size in self.sizes]

    def peer(self, name: str, *arguments: object, ranks: int = 1, passed_on: Line = (), **flags: Any) -> Any:
        """Timed with the cores divided evenly among its ranks, which is the fastest setting found for both peers."""
        if not self.copy:
            return None
        how = {key: flags.pop(key) for key in ("steps", "until") if key in flags}
        line = [*script("peers.py", name, *arguments, copy=self.copy, **flags), "--", *passed_on]
        if ranks > 1:
            torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr", "127.0.0.1"]
            line = mpirun(ranks, line) if name == "original" else [*torchrun, "--nproc-per-node", ranks, *line[2:]]
        try:
            return name, measure(line, **how, OMP_NUM_THREADS=str(max(1, CORES // ranks)), PYTHONUNBUFFERED="1")
        except RuntimeError as error:  # a peer that crashes costs one ratio, not the whole run
            click.echo(error, err=True)
            return name, None

    def add(self, work: str, engine: str, ours: Timing, peer: Any = None, images: int = 0, precision: str = "") -> None:
        def figure(timing: Timing) -> str:
            speed = f"{images / timing.seconds:,.1f} img/s" if images else f"{timing.seconds:.2f} s"
            return f"{speed}, {timing.peak_gb:.2f} GB"

        row = {"work": work, "engine": engine, "precision": precision, "facemill": figure(ours)}
        row |= {"seconds": ours.seconds, "peak_gb": ours.peak_gb, "images": images}
        if peer and not peer[1]:
            row["peer"] = f"{peer[0]}: failed"
        elif peer:
            name, theirs = peer
            row |= {"peer": f"{name}: {figure(theirs)}", "ratio": f"{theirs.seconds / ours.seconds:.1f}x"}
            row |= {"peer_seconds": theirs.seconds, "peer_peak_gb": theirs.peak_gb}
        self.rows.append(row)
        click.echo("  ".join(cells(row)), err=True)

    def precisions(self, engine: str) -> list[str]:
        """fp32, which the peers use on a CPU, and the default too if that is another."""
        code = f"from facemill import engines; print(engines.start({engine!r}).precision('auto'))"
        default = measure([sys.executable, "-c", code]).output.split()[-1] if engine == "torch" or gpus() else "fp32"
        return list(dict.fromkeys(["fp32", default]))


COLUMNS = ("work", "engine", "precision", "facemill", "peer", "ratio")


def cells(row: dict[str, Any]) -> list[str]:
    return [row.get(name, "") for name in COLUMNS]


@group
def train(bench: Bench) -> None:
    dataset, batch = inputs.packed(bench.root, CLASSES), bench.batch
    for engine in bench.engines:
        precisions = bench.precisions(engine)
        for network, ranks in product(bench.networks, bench.ranks):
            if engine == "mxnet" and network not in ("y1", "y2", *IRESNET_UNITS):  # the original has no such network
                continue
            if network not in ("y1", "y2"):
                given = {"dataset": dataset, "folder": bench.fresh(), "network": network, "classes": CLASSES}
                peer = bench.peer(PEER_OF[engine], "train", ranks=ranks, steps=bench.steps, batch=batch, **given)
            elif ranks == 1:  # neither peer has this network
                line = script(
                    "plain.py",
                    engine,
                    network=network,
                    batch=batch,
                    **{"classes": CLASSES} if engine == "torch" else {},
                )
                peer = f"plain {engine}", measure(line, bench.steps, OMP_NUM_THREADS=str(CORES))
            else:
                peer = None
            for precision in precisions:
                flags = {"engine": engine, "precision": precision, "batch_size": batch, "log_every": 1}
                line = facemill("train", dataset=dataset, network=network, models_root=bench.fresh(), **flags)
                ours = measure(mpirun(ranks, line) if ranks > 1 else line, bench.steps)
                bench.add(f"train {network}, {ranks} x {batch}", engine, ours, peer, batch * ranks, precision)


@group
def teacher(bench: Bench) -> None:
    """y1 with a y1 as its teacher, beside y1 alone. Augmented images miss the teacher's cache."""
    flags = {"dataset": inputs.packed(bench.root, 100), "network": "y1", "batch_size": bench.batch, "log_every": 1}
    taught = {"teacher": inputs.model(bench.root, "y1")}
    for engine in bench.engines:
        alone, cached, running = (
            measure(facemill("train", engine=engine, models_root=bench.fresh(), **flags, **more), bench.steps)
            for more in ({}, taught, taught | {"augment_cutout": 1})
        )
        for how, timing in (("cached", cached), ("running", running)):
            bench.add(f"train y1 with a {how} teacher", engine, timing, ("alone", alone), bench.batch)


@group
def sharing(bench: Bench) -> None:
    """The slower of two jobs on the same cores, against one alone. A timed stretch spans several turns."""

    def job(engine: str) -> Timing:
        flags = {"network": "tiny", "batch_size": bench.batch, "log_every": 50, "epochs": 1000, "compile": "off"}
        line = facemill(
            "train", dataset=inputs.packed(bench.root, 500), engine=engine, models_root=bench.fresh(), **flags
        )
        return measure(line, bench.steps)

    for engine in bench.engines:
        alone = job(engine)
        with ThreadPoolExecutor(2) as pool:
            slower = max(pool.map(job, [engine] * 2), key=lambda timing: timing.seconds)
        bench.add("train tiny beside another job", engine, slower, ("alone", alone), 50 * bench.batch)


def _head(bench: Bench, engine: str, classes: int, ratio: float, batch: int, size: int, with_peer: bool) -> None:
    given = {"classes": classes, "ratio": ratio, "batch": batch}
    peer = bench.peer(PEER_OF[engine], "head", steps=bench.steps, **given) if with_peer else None
    for precision in bench.precisions(engine) if with_peer else ["fp32"]:
        ours = measure(script("parts.py", "head", engine=engine, size=size, precision=precision, **given), bench.steps)
        bench.add(f"head, {classes:,} classes, ratio {ratio:g}, {batch} x {size}", engine, ours, peer, 0, precision)


@group
def head(bench: Bench) -> None:
    for (classes, ratio), engine in product(bench.pick((85_742, 1), (1_000_000, 0.1)), bench.engines):
        _head(bench, engine, classes, ratio, 512, 512, with_peer=True)


@group
def losses(bench: Bench) -> None:
    """The head with each other loss and optimiser, beside the plain one."""
    own = f"{HERE.parent}/examples/my_margin.py:linear_arc"
    others = [{"sub_centres": 3}, {"loss": "curricularface"}, {"interclass_filter": 0.4}, {"optimizer": "adamw"}]
    for engine in bench.engines:
        line = script("parts.py", "head", engine=engine, classes=85_742, ratio=1, batch=512)
        plain = "arcface", measure(line, bench.steps)
        for given in [*others, {"loss": own}]:
            ours = measure([*line, "--settings", json.dumps(given)], bench.steps)
            ((name, value),) = given.items()
            bench.add(f"head, 85,742 classes, {name} {Path(str(value)).name}", engine, ours, plain)


@group
def scale(bench: Bench) -> None:
    """The same sample from ever more classes, then a larger sample, then another shape."""
    for shape in (
        (10**5, 1, 512, 512),
        (10**6, 0.1, 512, 512),
        (4 * 10**6, 0.025, 512, 512),
        (10**6, 0.4, 512, 512),
        (10**6, 0.1, 96, 128),
    ):
        _head(bench, bench.engines[0], *shape, with_peer=False)


@group
def loader(bench: Bench) -> None:
    dataset = inputs.packed(bench.root, CLASSES)
    peer = bench.peer("original", "loader", steps=bench.steps, dataset=dataset, images=2048)
    ours = measure(script("parts.py", "loader", dataset=dataset, images=2048), bench.steps)
    bench.add("load and mirror", "", ours, peer, 2048)


@group
def index(bench: Bench) -> None:
    folder = inputs.many_records(bench.root, 17_000_000)
    code = f"import pathlib, facemill.datasets.sources as s; s.open_dataset(pathlib.Path({str(folder)!r})).fingerprint"
    for when in ("first", "again"):
        timing = measure([sys.executable, "-c", code], XDG_CACHE_HOME=str(folder))
        bench.add(f"open 17 million records, {when}", "", timing)


@group
def verify(bench: Bench) -> None:
    model = inputs.model(bench.root, "y1")
    measure(facemill("export", "--overwrite", model=model, output=bench.root / "y1.onnx"))
    for pairs in bench.pick(600, 6000):
        flags = {"data_dir": bench.root, "target": inputs.pairs(bench.root, pairs).stem}
        # Up to its last embedding: the original then fails in today's SciPy.
        peer = bench.peer("original", "verify", until="infer time", passed_on=script("", model=model, **flags)[3:])
        for engine in [*bench.engines, "onnx"]:
            chosen = {"model": bench.root / "y1.onnx"} if engine == "onnx" else {"model": model, "engine": engine}
            ours = measure(facemill("verify", **chosen, **flags))
            bench.add(f"verify y1, {pairs:,} pairs", engine, ours, peer, 0, "fp32")
        # The original's callback runs the same function as its script, on rank 0 alone, with the set already loaded.
        peer = peer and (peer[0], peer[1] and peer[1].between("testing verification", "infer time"))
        for engine in bench.engines:
            _verify_in_training(bench, engine, pairs, peer)


def _verify_in_training(bench: Bench, engine: str, pairs: int, peer: Any) -> None:
    flags = {"network": "y1", "batch_size": 2, "max_update": 1, "val_targets": inputs.pairs(bench.root, pairs)}
    line = facemill("train", dataset=inputs.packed(bench.root, 100), engine=engine, models_root=bench.fresh(), **flags)
    ours = measure(mpirun(bench.ranks[-1], line), until="XNorm").between("Iter:", "XNorm")
    bench.add(f"verify y1 in training, {pairs:,} pairs, {bench.ranks[-1]} ranks", engine, ours, peer, 0, "fp32")


@group
def all_pairs(bench: Bench) -> None:
    for images in bench.pick(5000, 50_000):
        timing = measure(script("parts.py", "all-pairs", images=images)).between("measuring", "measured")
        bench.add(f"all pairs of {images:,} images, without the network", "", timing)


@group
def clean(bench: Bench) -> None:
    for images in bench.pick(100_000, 1_000_000):
        flags = {"model": inputs.model(bench.root, "tiny", 512), "output": bench.fresh()}
        timing = measure(script("parts.py", "clean", inputs.noisy_list(bench.root, images), **flags))
        bench.add(f"clean {images:,} images, without the network", "", timing)
        shutil.rmtree(flags["output"])


@group
def checkpoint(bench: Bench) -> None:
    """Memory is what rank 0 needs beyond training's."""
    for classes in bench.pick(100_000, 2_000_000):
        folder = bench.fresh()
        line = mpirun(2, script("parts.py", "checkpoint", folder=folder, engine=bench.engines[0], classes=classes))
        for what in ("save", "resume"):
            seconds, extra = re.findall(rf"rank 0 {what} (\S+) s (\S+) GB", measure(line).output)[0]
            bench.add(f"{what}, {classes:,} classes, 2 ranks", bench.engines[0], Timing(float(seconds), float(extra)))
        shutil.rmtree(folder)


@group
def pack(bench: Bench) -> None:
    for images in bench.pick(100_000, 1_000_000):
        photos, folder, peer = inputs.photos(bench.root, images), bench.fresh(), None
        if bench.copy and images <= 100_000:
            folder.mkdir()
            peer = "im2rec", measure(script("plain.py", "pack", photos=photos, folder=folder))
            shutil.rmtree(folder)
        bench.add(f"pack {images:,} JPEGs", "", measure(facemill("pack", photos, output=folder)), peer, images)
        shutil.rmtree(folder)


@group
def embed(bench: Bench) -> None:
    for images, engine in product(bench.pick(1, 2000), bench.engines):
        flags = {"model": inputs.model(bench.root, "y1"), "engine": engine, "output": bench.fresh()}
        timing = measure(facemill("embed", inputs.photos(bench.root, images), **flags))
        bench.add(f"embed {images:,} with y1", engine, timing, None, 0, "fp32")


@group
def export(bench: Bench) -> None:
    for network in bench.pick("y1", "r100"):
        line = facemill("export", model=inputs.model(bench.root, network), output=f"{bench.fresh()}.onnx")
        bench.add(f"export {network}", bench.engines[0], measure(line))


@group
def ijb(bench: Bench) -> None:
    bench.add(
        "IJB-C's size, without the network", "", measure(script("parts.py", "ijb", folder=inputs.ijb_c(bench.root)))
    )


@group
def start(bench: Bench) -> None:
    bench.add("train --help", "", measure(facemill("train", "--help")))
    for engine in bench.engines:  # up to the end of step 2, the first that the peers report
        given = {"dataset": inputs.packed(bench.root, CLASSES), "network": "r18"}
        until = "Iter:" if engine == "mxnet" else "Global Step"
        peer = bench.peer(
            PEER_OF[engine], "train", until=until, folder=bench.fresh(), classes=CLASSES, batch=bench.batch, **given
        )
        flags = {"engine": engine, "batch_size": bench.batch, "max_update": 20, "log_every": 1}
        ours = measure(facemill("train", models_root=bench.fresh(), **given, **flags), until="Iter:2")
        bench.add("start a short r18 run, up to step 2", engine, ours, peer, 0, bench.precisions(engine)[-1])


@click.command(help=__doc__)
@click.option("--insightface", type=click.Path(exists=True, path_type=Path), help="A copy that runs on this machine.")
@click.option("--only", default=",".join(GROUPS), show_default=True)
@click.option("--sizes", default="small,large", show_default=True)
@click.option("--engines", default=",".join(filter(installed, PEER_OF)), show_default=True)
@click.option("--networks", default="r18,r50,y1,mbf,vit_t", show_default=True)
@click.option("--ranks", default="1,2", show_default=True)
@click.option("--batch-size", default=32, show_default=True)
@click.option("--steps", default=3, show_default=True, help="The fewest to time after the first; the median counts.")
@click.option("--json", "json_path", type=Path, default="benchmark.json", show_default=True)
def main(
    insightface: Path | None,
    only: str,
    sizes: str,
    engines: str,
    networks: str,
    ranks: str,
    batch_size: int,
    steps: int,
    json_path: Path,
) -> None:
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(
            Path(root), insightface and insightface.resolve(), steps, batch_size, engines.split(","),
            networks.split(","), [int(each) for each in ranks.split(",")],
            [("small", "large").index(each) for each in sizes.split(",")],
        )  # fmt: skip
        machine = {"cores": CORES, "platform": platform.platform(), "gpus": [gpu.name for gpu in gpus()]}
        for name in only.split(","):
            GROUPS[name](bench)
            json_path.write_text(json.dumps({"machine": machine, "rows": bench.rows}, indent=1))
    click.echo(table([COLUMNS, *map(cells, bench.rows)]))
    click.echo("On a CPU the peers run in fp32.")


if __name__ == "__main__":
    main()
