"""The training path, on both engines and under real mpirun."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import (
    ROOT,
    arrays,
    assert_same,
    cli,
    losses,
    metrics,
    mpirun,
    mxnet_embeddings,
    pictures,
    run,
    steps,
    train,
    train_flags,
    write_people,
)  # fmt: skip
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import facemill
from facemill import FacemillError
from facemill.networks.checkpoint import load_model

# With BatchNorm frozen, nothing depends on how a global batch is divided.
FROZEN = {"freeze_bn": True, "max_update": 3, "backbone_lr": 0.01, "val_targets": "none"}


def test_any_division_of_a_global_batch_gives_the_same_updates(faces, tmp_path, engine):
    train(faces, tmp_path / "1", engine, batch_size=12, **FROZEN)
    for name, ranks, passes in (("2", 2, 1), ("3", 3, 1), ("accumulated", None, 3), ("both", 2, 2)):
        train(
            faces, tmp_path / name, engine, ranks, batch_size=12 // passes // (ranks or 1), accumulate=passes, **FROZEN
        )
        assert_same(arrays(tmp_path / name), arrays(tmp_path / "1"), 1e-3)
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "1"), rel=1e-4)


def test_accumulation_draws_the_sample_of_the_larger_batch(faces, tmp_path, engine):
    train(faces, tmp_path / "a", engine, batch_size=6, sample_ratio=0.5, **FROZEN)
    train(faces, tmp_path / "b", engine, batch_size=3, accumulate=2, sample_ratio=0.5, **FROZEN)
    assert_same(arrays(tmp_path / "b"), arrays(tmp_path / "a"), 1e-3)


def test_gradients_reduced_in_several_buckets(faces, tmp_path, engine):
    """An IResNet has several, with shortcuts that cross from one to the next."""
    options = FROZEN | {"network": "r18", "embedding_size": 8, "max_update": 1, "clip_norm": 1}
    train(faces, tmp_path / "1", engine, batch_size=2, **options)
    train(faces, tmp_path / "2", engine, 2, batch_size=1, **options)
    assert_same(arrays(tmp_path / "2"), arrays(tmp_path / "1"), 5e-3)


def test_the_engines_keep_the_same_statistics(faces, tmp_path):
    """tests/test_gradients.py compares their gradients, and tests/test_optimizers.py their updates."""
    for engine in ("mxnet", "torch"):
        train(faces, tmp_path / engine, engine, max_update=5, backbone_lr=0, loss="adaface")
    ours, theirs = ({k: v for k, v in arrays(tmp_path / e).items() if "momentum" not in k} for e in ("torch", "mxnet"))
    assert_same(ours, theirs, 1e-4)
    assert losses(tmp_path / "torch") == pytest.approx(losses(tmp_path / "mxnet"), rel=1e-4)
    embeddings = [{"x": facemill.load(tmp_path / e, engine=e).embedder(pictures())} for e in ("torch", "mxnet")]
    assert_same(*embeddings, 1e-4)


def test_the_update_rule_and_clipping(faces, tmp_path, engine):
    options = {"lr_steps": 1, "backbone_lr": 0.1, "warmup": 0, "clip_norm": 0.5, "save_every": 1, "keep_last": 3}
    train(faces, tmp_path, engine, max_update=2, val_targets="none", **options)
    first, second = arrays(tmp_path, 1), arrays(tmp_path, 2)
    names = [name.split(":")[1] for name in first if name.startswith("momentum:")]
    squares = 0
    for name in names:
        weight, velocity = first[f"arg:{name}"], second[f"momentum:{name}"]
        np.testing.assert_allclose(second[f"arg:{name}"], weight - 0.01 * velocity, atol=1e-6)
        squares += np.square(velocity - 0.9 * first[f"momentum:{name}"] - 5e-4 * weight).sum()
    assert metrics(tmp_path)[1]["gradient_norm"] > 1 and np.sqrt(squares) == pytest.approx(0.5, rel=1e-3)
    assert (second["arg:fc1_gamma"] == 1).all()


def test_loss_scaling(faces, tmp_path, engine):
    options = {"max_update": 3, "val_targets": "none"}
    train(faces, tmp_path / "plain", engine, **options)
    train(faces, tmp_path / "scaled", engine, loss_scale=1024, **options)
    assert_same(arrays(tmp_path / "scaled"), arrays(tmp_path / "plain"), 1e-5)
    output = train(faces, tmp_path / "overflow", engine, 2, loss_scale=2.0**100, **options)
    assert "step 1 overflowed" in output and "step 2 overflowed" not in output
    assert [row.get("loss_scale") for row in metrics(tmp_path / "overflow")] == [None, 2**24, 2**24]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32(faces, tmp_path, precision):
    for name in ("fp32", precision):
        train(faces, tmp_path / name, "torch", precision=name, loss_scale=16, **FROZEN)
    assert losses(tmp_path / precision) == pytest.approx(losses(tmp_path / "fp32"), rel=0.05)
    assert losses(tmp_path / precision) != losses(tmp_path / "fp32")


def test_an_mxnet_job_never_loads_torch(faces, tmp_path):
    line = [sys.executable, "-X", "importtime", ROOT / "train.py", *train_flags(faces, tmp_path, "mxnet", **FROZEN)]
    loaded = {each.split("|")[-1].strip() for each in run(line).splitlines()}
    assert "mxnet.symbol" in loaded and not {"torch.nn", "horovod"} & loaded


def test_a_run_learns_and_leaves_the_documented_folder(mx, faces, tmp_path, engine):
    (tmp_path / "run.toml").write_text('callbacks = ["plugins:RecordRanks", "plugins:Counter"]\nverify_every = 20')
    folder = tmp_path / "run"
    output = train(faces, folder, engine, 2, config=tmp_path / "run.toml", epochs=10, batch_size=12, log_every=10)
    assert "Traceback" not in output and "tensorboard --logdir" in output

    rows = metrics(folder)
    assert [row["step"] for row in rows] == [row["counted"] for row in rows] == list(range(1, 59))
    assert rows[-1]["accuracy"] > 0.8 > 0.4 > rows[9]["accuracy"]
    expected = {"loss", "lr", "gradient_norm", "speed", "speed_per_rank", "eta_seconds", "peak_memory_gb"}
    assert expected | {"loader_queue", "data_wait_share", "holdout/xnorm"} <= rows[-1].keys()
    for rank in range(2):
        text = (folder / f"{rank}_hist.log").read_text()
        prefix = rf"rank-id:{rank}:\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d,\d{{3}}-"
        assert all(re.match(prefix, line) for line in text.splitlines())
        assert re.search(prefix + r"Iter:20 Rank:\d+\.\d\d it/sec Total:\d+\.\d\d it/sec \[3\]\[loss\]:\d+\.\d\d", text)
    assert re.findall(r"\[holdout\]\[(\d+)\]Accuracy-Flip: \d\.\d{5}\+-\d\.\d{5}\n", text) == ["20", "40", "58"]
    scores = [row["holdout/accuracy_flip"] for row in rows if "holdout/xnorm" in row]
    assert f"[holdout][58]Accuracy-Highest: {max(scores):.5f}" in text
    assert re.findall(r"Epoch:(\d+) ", (folder / "result.log").read_text()) == [str(epoch) for epoch in range(10)]
    assert json.loads((folder / "config.json").read_text())["num_classes"] == 23
    events = EventAccumulator(str(folder / "log_tensorboard")).Reload()
    assert expected | {"holdout/accuracy_flip", "counted"} <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("loss")] == [10, 20, 30, 40, 50, 58]
    assert events.Tags()["tensors"] == ["custom_scalars__config__"]

    ranks = [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(2)]
    assert_same(load_model(folder / "model").weights, ranks[0])
    assert_same(load_model(folder / "model_average").weights, {k: (v + ranks[1][k]) / 2 for k, v in ranks[0].items()})
    assert {name for name in ranks[0] if (ranks[0][name] != ranks[1][name]).any()} == {
        k for k in ranks[0] if "moving" in k
    }
    for name in ("model", "model_average", "model_best"):
        ours = facemill.load(folder / name, engine=engine).embedder(pictures())
        assert_same({name: ours}, {name: mxnet_embeddings(mx, folder / name, pictures())}, 1e-4)
    for name, score in (("model_best", max(scores)), ("model_average", scores[-1])):
        assert f"Accuracy-Flip: {score:.5f}" in cli("verify", model=folder / name, data_dir=faces)


def test_more_ranks_than_classes_and_a_set_smaller_than_a_batch(tmp_path, engine):
    train(write_people(tmp_path / "people", ["a", "b"], 2), tmp_path / "run", engine, 3, max_update=2)
    assert (
        arrays(tmp_path / "run")["centres"].shape == (2, 64) and not (tmp_path / "run/model_best-0000.params").exists()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"batch_size": "many"}, "must be a whole number"), ({"frequent": 5}, "is called --log-every"),
     ({"val_targets": "lfw"}, "lfw.bin does not exist")],
)  # fmt: skip
def test_a_mistake_is_reported_once(faces, tmp_path, engine, change, message):
    output = train(faces, tmp_path / "run", engine, 3, succeed=False, **change)
    assert output.count(message) == 1 and "Traceback" not in output and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_classes": 20}, "labels up to 22, out of range"), ({"best_target": "lfw"}, "not among the validation sets"),
     ({"precision": "bf16"}, "MXNet cannot run bf16"), ({"device": "gpu"}, "no NVIDIA GPU")],
)  # fmt: skip
def test_settings_that_do_not_fit_the_data_or_the_machine(faces, tmp_path, change, message):
    with pytest.raises(FacemillError, match=message):
        train(faces, tmp_path, "mxnet", **change)


def test_presets(faces, tmp_path):
    with pytest.raises(FacemillError, match=r"preset emore needs its data.*--data-dir"):
        train("emore", tmp_path / "a", "mxnet")
    with pytest.raises(FacemillError, match="Did you mean 'emore'"):
        train("emoer", tmp_path / "a", "mxnet")
    with pytest.raises(FacemillError, match=r"does not fit.*ranks"):
        train("10000w", tmp_path / "a", "mxnet", embedding_size=4096, num_classes=5_000_000)
    assert "Expected 85,742 classes" in train("emore", tmp_path / "a", "mxnet", data_dir=faces, **FROZEN)
    train("100w", tmp_path / "b", "mxnet", num_classes=3000, sample_ratio=0.1, **FROZEN)
    assert len(arrays(tmp_path / "b")["centres"]) == 3000


def test_torchrun_and_srun_train_as_mpirun_does(faces, tmp_path):
    def line(name):
        return [str(ROOT / "train.py"), *train_flags(faces, tmp_path / name, "torch", **FROZEN)]

    run([*mpirun(2), sys.executable, *line("mpirun")])
    run(["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", *line("torchrun")])
    slurm = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_JOB_ID": str(os.getpid())}
    tasks = [slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]  # what srun gives its tasks
    jobs = [subprocess.Popen([sys.executable, *line("srun")], env=environment) for environment in tasks]
    assert [job.wait(200) for job in jobs] == [0, 0]
    for name in ("torchrun", "srun"):
        assert steps(tmp_path / name) == [3]
        assert_same(arrays(tmp_path / name), arrays(tmp_path / "mpirun"))


def test_the_launcher_lines_of_the_docs_work_outside_the_checkout(faces, tmp_path):
    rows = re.findall(r"\| `(facemill launch \w+ .*) \.\.\.` \|", (ROOT / "docs/training.md").read_text())
    lines = [row.replace("-np 16 -H a:8,b:8", "-np 2 --oversubscribe").replace(" 8 ", " 2 ") for row in rows]
    for line in lines:
        launcher = line.split()[2]
        run([*line.split(), *train_flags(faces, launcher, "torch", **FROZEN)], cwd=tmp_path)
        assert json.loads((tmp_path / launcher / "config.json").read_text())["ranks"] == 2
    assert len(lines) == 3


class Shrinking:
    """An Objective: half the mean squared length of the embeddings."""

    figures = ("loss", "half_square")

    def begin(self, step):
        self.images = step.labels.size

    def differentiate(self, embeddings, index):
        value = (embeddings * embeddings).sum().reshape(1) / (2 * self.images)
        return embeddings / self.images, dict.fromkeys(self.figures, value)

    def update(self, update):
        pass


def test_a_step_adds_its_objectives_up(faces, tmp_path, engine):
    class Add(facemill.Callback):
        def start(self, run):
            run.trainer.other_objectives.append(Shrinking())

    options = {"network": "tiny", "engine": engine, "precision": "fp32", "batch_size": 6, "log_every": 1} | FROZEN
    for name, callbacks in (("plain", []), ("both", [Add])):
        facemill.train(faces, models_root=tmp_path / name, callbacks=callbacks, **options)
    plain, both = metrics(tmp_path / "plain"), metrics(tmp_path / "both")
    assert both[0]["loss"] == pytest.approx(plain[0]["loss"] + both[0]["half_square"], rel=1e-5)
    lengths = [np.linalg.norm(facemill.load(tmp_path / name).embedder(pictures())) for name in ("plain", "both")]
    assert lengths[1] < 0.9 * lengths[0]
