"""Running Facemill as a user does, and reading what it leaves."""

import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from facemill.commands.main import facemill
from facemill.datasets.images import encode
from facemill.datasets.synthetic import draw_face
from facemill.networks.module_files import read_weights
from facemill.networks.params import read_params
from facemill.training import store
from facemill.training.upgrade import LATER_IDENTITY

ROOT = Path(__file__).resolve().parent.parent
SLOW_TOO = "FACEMILL_TEST_ALL" in os.environ  # adds the slowest tests
TESTS = ROOT / "tests"


def flags(**values):
    line = []
    for name, value in values.items():
        if value is not None:
            line += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return line


def cli(*arguments, **values):
    """Run a command in this process, and return what it printed and warned of."""
    output = io.StringIO()
    logger, handler = logging.getLogger("facemill"), logging.StreamHandler(output)
    logger.addHandler(handler)
    try:
        with contextlib.redirect_stdout(output):
            facemill.main([*map(str, arguments), *flags(**values)], standalone_mode=False)
    finally:
        logger.removeHandler(handler)
    return output.getvalue()


def mpirun(ranks):
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]


def train_flags(dataset, folder, engine, **values):
    usual = {
        "network": None if "pretrained" in values else "tiny",
        "batch_size": 6,
        "log_every": 1,
        "precision": "fp32",
    }
    return flags(dataset=dataset, models_root=folder, engine=engine, **usual | values)


def train_line(dataset, folder, engine, ranks=2, **values):
    return [*mpirun(ranks), sys.executable, str(ROOT / "train.py"), *train_flags(dataset, folder, engine, **values)]


def run(line, succeed=True, cwd=TESTS, **options):
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=300, cwd=cwd, **options)
    assert (result.returncode == 0) == succeed, result.stdout + result.stderr
    return result.stdout + result.stderr


def train(dataset, folder, engine, ranks=None, succeed=True, **values):
    """Under mpirun if `ranks` is given, else in this process."""
    if ranks:
        return run(train_line(dataset, folder, engine, ranks, **values), succeed)
    return cli("train", *train_flags(dataset, folder, engine, **values))


@contextlib.contextmanager
def started(line, folder, step=3):
    """A job that has logged `step`. Whatever is left of it is killed afterwards."""
    with open(f"{folder}.out", "w") as output:
        job = subprocess.Popen(line, stdout=output, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL, cwd=TESTS)
    job.output = Path(f"{folder}.out").read_text
    family = []
    try:
        deadline = time.monotonic() + 200
        while f"Iter:{step} " not in job.output():
            assert job.poll() is None and time.monotonic() < deadline, job.output()
            time.sleep(0.02)
        family = psutil.Process(job.pid).children(recursive=True)
        ranks = {each.environ().get("OMPI_COMM_WORLD_RANK"): each for each in family}
        job.ranks = [ranks[key] for key in sorted(filter(None, ranks))]
        yield job
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.kill()
        job.wait()


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [row["loss"] for row in metrics(folder)]


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("step-*"))


def steps(folder):
    return [int(path.name[5:]) for path in checkpoints(folder)]


def arrays(folder, step=None):
    """Every array of a run's newest checkpoint, or of the one at `step`."""
    path = checkpoints(folder)[-1] if step is None else folder / "checkpoints" / f"step-{step:08d}"
    module = path / "model_average.safetensors"
    found = read_weights(module) if module.exists() else read_params(path / "model_average-0000.params")
    for file in path.glob("optimizer.*.params"):
        found |= {f"{file.stem.partition('.')[2]}:{name}": values for name, values in read_params(file).items()}
    return found | {file.stem: np.load(file) for file in path.glob("centres*.npy")}


def saved_part(path, name):
    """The JSON data of one part of a checkpoint, which must be whole."""
    store.verify(path)
    return store.read_saved(path).parts[name].data


def as_format_1(folder, **state_of_0_1_0):
    """Rewrite a run's checkpoints as release 0.1.0 wrote them, for the cases that its fixture does not have."""
    for path in checkpoints(folder):
        saved = store.read_saved(path)
        data = {name: part.data for name, part in saved.parts.items()}
        buffers = saved.parts["backbone"].arrays["buffers"].values()
        np.save(path / "statistics.npy", np.pad(np.hstack(list(buffers)), ((0, 0), (0, 1))))
        (path / "optimizer.momentum.params").rename(path / "momentum.params")
        (path / "backbone.buffers.params").unlink()
        state = {key: saved.record[key] for key in ("step", "seen", "score", "recipe")}
        state["identity"] = {key: value for key, value in saved.record["identity"].items() if key not in LATER_IDENTITY}
        state |= {name: data[name] for name in ("metrics", "bad_images", "callbacks")} | {"best": None, "scored_by": []}
        state["trainer"] = {"loss_scaler": data["loss_scale"], "margin": data["margin"]}
        sums = {file.name: store.checksum(file) for file in path.iterdir() if file.name != store.MANIFEST}
        manifest = {"format_version": 1, "files": sums, "state": state | state_of_0_1_0}
        (path / store.MANIFEST).write_text(json.dumps(manifest | {"checksum": store._content_checksum(manifest)}))


def assert_same(actual, expected, tolerance=0.0):
    """Bit for bit, or each array within `tolerance` of its own length."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        error = np.linalg.norm(actual[name].astype(float) - values)
        assert error <= tolerance * (np.linalg.norm(values) + 1e-3), (name, error, np.linalg.norm(values))


def pictures(count=4):
    return np.stack([draw_face(person, 0) for person in range(count)])


def mxnet_embeddings(mx, prefix, images):
    """By MXNet alone, as InsightFace's scripts do it."""
    symbol, arguments, statistics = mx.model.load_checkpoint(str(prefix), 0)
    module = mx.mod.Module(symbol, label_names=None)
    batch = mx.nd.array(images.transpose(0, 3, 1, 2))
    module.bind([("data", batch.shape)], for_training=False)
    module.set_params(arguments, statistics)
    module.forward(mx.io.DataBatch([batch]), is_train=False)
    return module.get_outputs()[0].asnumpy().reshape(len(images), -1)


def write_people(root, people, images=3, first=0):
    """A folder per person of drawn faces. `people` is a list of names."""
    for person, name in enumerate(people, first):
        (root / name).mkdir(parents=True)
        for image in range(images):
            (root / name / f"{image}.jpg").write_bytes(encode(draw_face(person, image)))
    return root
