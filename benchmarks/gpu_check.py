"""Check and time the PyTorch engine on one GPU, in at most 8 minutes, with no data and no network.

Without a GPU it runs the same checks on the CPU, at small sizes.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import inputs
import numpy as np
from harness import HERE, Line, Timing, measure, script

from facemill.datasets.synthetic import demo_folder, write_faces
from facemill.engines.choice import choose
from facemill.engines.launch import Launch
from facemill.networks.params import read_params

BUDGET = 470  # seconds
UNCAPTURED = "CUDA graphs are not used"
Verdict = tuple[bool | None, str]  # None for a timing that there was no time left for


class Check:
    def __init__(self, root: Path) -> None:
        self.root, self.deadline = root, time.monotonic() + BUDGET
        self.gpu = choose("torch", "auto", Launch())[1]
        self.faces = demo_folder() if self.gpu else root / "faces"
        if not self.gpu:
            write_faces(self.faces, people=60, images=8, held_out=20, pairs=200)

    def measure(self, line: Line, steps: int = 0) -> Timing:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        return measure(line, steps, limit=self.deadline - time.monotonic())

    def line(self, name: str, **flags: Any) -> Line:
        usual = {"engine": "torch", "dataset": self.faces, "network": "tiny", "batch_size": 32, "log_every": 1}
        return script("../train.py", "--cuda-graphs", **usual | {"models_root": self.root / name} | flags)

    def train(self, name: str, **flags: Any) -> list[dict[str, Any]]:
        self.measure(self.line(name, **flags))
        return [json.loads(row) for row in (self.root / name / "metrics.jsonl").read_text().splitlines()]

    def against_the_cpu(self, kind: str, slot: str, **flags: Any) -> Verdict:
        """Momentum is a sum of the gradients alone, so it shows an error that the weights would hide."""
        flags |= {"max_update": 2, "sample_ratio": 0.7, "val_targets": "none"}
        low = {"precision": "auto", "compile": "on", "loss_scale": 16} if self.gpu else {"precision": "bf16"}
        runs = {"cpu": {"device": "cpu", "precision": "fp32"}, "full": {"precision": "fp32"}, "low": low}
        losses = {
            name: np.array([row["loss"] for row in self.train(f"{kind}-{name}", **how, **flags)], float)
            for name, how in runs.items()
        }

        def momentum(name: str) -> list[np.ndarray]:
            folder = self.root / f"{kind}-{name}" / "checkpoints/step-00000002"
            backbone = np.concatenate(
                [each.ravel() for each in read_params(folder / f"optimizer.{slot}.params").values()]
            )
            return [backbone, np.load(folder / f"centres_{slot}.npy")]

        def difference(name: str) -> float:
            parts = zip(momentum(name), momentum("cpu"), strict=True)
            errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in parts]
            return float(np.max([*errors, *np.abs(losses[name] / losses["cpu"] - 1)]))

        full, rough = difference("full"), difference("low")
        return (
            full < 0.01 and rough < 0.3,
            f"losses and gradients differ by {full:.1e} in fp32, {rough:.1e} on the fast path",
        )

    def demo_with_a_stop(self) -> Verdict:
        flags = (
            {"batch_size": 64, "max_update": 750, "log_every": 10} if self.gpu else {"max_update": 120, "log_every": 10}
        )
        with subprocess.Popen(list(map(str, self.line("demo", **flags))), stdout=subprocess.PIPE, text=True) as job:
            timer = threading.Timer(self.deadline - time.monotonic(), job.kill)
            timer.daemon = True
            timer.start()
            next(text for text in job.stdout or () if "Iter:20 " in text)
            job.send_signal(signal.SIGTERM)
            stopped = "Stopped after step" in job.communicate()[0] and job.returncode == 0
        rows = self.train("demo", **flags)
        once = [row["step"] for row in rows] == list(range(10, flags["max_update"] + 1, 10))
        accuracy = rows[-1]["holdout/accuracy_flip"]
        said = f"stopped: {stopped}; each step logged once: {once}; Accuracy-Flip {accuracy:.4f}"
        return stopped and once and accuracy > (0.93 if self.gpu else 0.8), said

    def no_waiting(self) -> Verdict:
        self.measure(script("parts.py", "no-waiting", folder=self.root / "waiting"))
        return True, "PyTorch's sync debug mode raised nothing"

    def race(self, ours: Line, plain: Line, images: int) -> Verdict:
        """On a GPU it fails if Facemill is the slower. A CPU's few small steps only show that both sides run."""
        mine, theirs = (self.measure(line, 1) for line in (ours, plain))
        ratio = theirs.seconds / mine.seconds
        said = f"{images / mine.seconds:,.0f} img/s, {ratio:.2f}x the plain baseline"
        if UNCAPTURED in mine.output:
            return False, f"{said}; {UNCAPTURED}"
        return ratio >= 1 or not self.gpu, said

    def network(self, network: str, compiled: str = "off", precision: str = "auto") -> Verdict:
        batch, every = (128, 10) if self.gpu else (2, 1)
        flags = {"network": network, "batch_size": batch, "log_every": every, "compile": compiled, "epochs": 1000}
        ours = self.line(f"{network}-{compiled}-{precision}", val_targets="none", precision=precision, **flags)
        plain = script("plain.py", "torch", network=network, classes=500, batch=batch, every=every)
        return self.race(ours, plain, batch * every)

    def head(self, classes: int, size: int) -> Verdict:
        given = {"classes": classes, "ratio": 0.1, "batch": 512, "size": size}
        return self.race(script("parts.py", "head", engine="torch", **given), script("plain.py", "torch", **given), 512)

    def loader(self) -> Verdict:
        given = {"dataset": inputs.packed(self.root, 500), "images": 8192 if self.gpu else 512}
        return self.race(script("parts.py", "loader", **given), script("plain.py", "loader", **given), given["images"])

    def correctness(self) -> dict[str, Callable[[], Verdict]]:
        graph = {"loss": "adaface", "backbone_lr": 0.001}
        module = {"network": f"{HERE.parent}/examples/my_network.py:build", "optimizer": "adamw", "backbone_lr": 1e-5}
        module |= {"loss": "curricularface", "sub_centres": 2, "ema": 0.9}
        checks: dict[str, Callable[[], Verdict]] = {
            "a step against the CPU": partial(self.against_the_cpu, "graph", "momentum", **graph),
            "a module's step with AdamW": partial(self.against_the_cpu, "module", "first_moment", **module),
            "the demo, stopped and resumed": self.demo_with_a_stop,
        }
        return checks | {"no waiting for the device": self.no_waiting} if self.gpu else checks

    def timings(self) -> dict[str, Callable[[], Verdict]]:
        """The most important first, since those that the time does not reach are skipped."""
        if not self.gpu:
            return {"y1": partial(self.network, "y1"), "head": partial(self.head, 20_000, 64), "loader": self.loader}
        return {
            "r50, compiled": partial(self.network, "r50", "on"),
            "head, 1,000,000 x 512, ratio 0.1": partial(self.head, 10**6, 512),
            "loader": self.loader,
            "r50, eager": partial(self.network, "r50"),
            "mbf, compiled": partial(self.network, "mbf", "on"),
            "r100, compiled": partial(self.network, "r100", "on"),
            "r50, eager in fp16": partial(self.network, "r50", precision="fp16"),
            # The baseline's dense gradient needs a narrow embedding to fit a GPU of 16 GB.
            "head, 10,000,000 x 32, ratio 0.1": partial(self.head, 10**7, 32),
        }


@click.command(help=__doc__)
@click.option("--json", "json_path", type=Path)
def main(json_path: Path | None) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_CACHE_HOME"] = root
        check = Check(Path(root))
        click.echo("On the GPU" if check.gpu else "No GPU that PyTorch can use: on the CPU, at small sizes")
        for name, function in (check.correctness() | check.timings()).items():
            try:
                passed, said = function()
            except Exception as error:
                late = time.monotonic() > check.deadline and name in check.timings()
                passed, said = (None, "out of time") if late else (False, repr(error))
            results[name] = {"passed": passed, "result": said}
            click.echo(f"{'ok     ' if passed else 'skipped' if passed is None else 'FAILED '} {name}: {said}")
    if json_path:
        json_path.write_text(json.dumps({"gpu": check.gpu, "results": results}, indent=1))
    sys.exit(any(each["passed"] is False for each in results.values()))


if __name__ == "__main__":
    main()
