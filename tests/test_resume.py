"""Checkpoints: exact resume, other ranks and engines, retention and damage."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from soak import KINDS, soak
from support import (
    SLOW_TOO,
    TESTS,
    arrays,
    as_format_1,
    assert_same,
    checkpoints,
    cli,
    losses,
    metrics,
    steps,
    train,
    write_people,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import facemill
from facemill import FacemillError
from facemill.datasets.augment import CHANGES
from facemill.training import centre_files, store

EVERYTHING = {"loss": "adaface", "sample_ratio": 0.5, "dropout": 0.2, "accumulate": 2, "loss_scale": 64, "log_every": 3}
EVERYTHING |= {"max_update": 9, "verify_every": 3, **{f"augment_{name}": 0.3 for name in CHANGES}}
OTHER_PARTS = {"optimizer": "adamw", "ema": 0.9, "freeze": "conv0*", "balance": 0.5, "augment": "own_code:noise"}
OTHER_PARTS |= {"loss": "curricularface", "sub_centres": 2, "interclass_filter": 0.5}
TIMINGS = ("time", "speed", "speed_per_rank", "eta_seconds", "peak_memory_gb", "loader_queue", "data_wait_share")


def history(folder):
    return [{name: value for name, value in row.items() if name not in TIMINGS} for row in metrics(folder)]


@pytest.mark.parametrize(("ranks", "more"), [(2, {}), (3, {}), (2, OTHER_PARTS)], ids=["2", "3", "other parts"])
def test_interrupted_and_resumed_is_bit_for_bit_the_same(faces, tmp_path, engine, ranks, more):
    options = EVERYTHING | more
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(faces, whole, engine, ranks, **options)
    assert "Stopped after step 4" in train(faces, broken, engine, ranks, callbacks="plugins:StopAt4", **options)
    assert "from step 4" in train(faces, broken, engine, ranks, **options)
    assert_same(arrays(broken), arrays(whole))
    assert history(broken) == history(whole) and steps(broken)[-1] == 9
    for name in ("model", "model_average", "model_best"):
        assert (broken / f"{name}-0000.params").read_bytes() == (whole / f"{name}-0000.params").read_bytes()


def test_a_run_moves_between_rank_counts_and_engines(faces, tmp_path, engine):
    options = {"freeze_bn": True, "backbone_lr": 0.003, "warmup": 0, "lr_steps": 5, "scale": 16, "margin_ramp": 8}
    options |= {"val_targets": "none", "keep_last": 9}
    other = "torch" if engine == "mxnet" else "mxnet"
    train(faces, tmp_path / "whole", engine, batch_size=12, max_update=8, **options)
    folder = tmp_path / "moved"
    for step, ranks, name in ((0, 2, engine), (2, 3, other), (4, 1, other), (6, 2, engine)):
        train(
            faces,
            folder,
            name,
            ranks,
            batch_size=12 // ranks,
            max_update=step + 2,
            callbacks="plugins:RecordRanks",
            **options,
        )
        if step:
            held = np.concatenate([np.load(folder / f"start-{step}-{rank}.npy") for rank in range(ranks)], axis=1)
            assert (held == [arrays(folder, step)[kind] for kind in ("centres", "centres_momentum")]).all()
    assert losses(folder) == pytest.approx(losses(tmp_path / "whole"), rel=1e-3)


def test_a_damaged_checkpoint_is_named_and_no_step_is_logged_twice(faces, tmp_path, engine):
    options = {"max_update": 6, "save_every": 2, "batch_size": 46, "callbacks": "plugins:Counter"}
    train(faces, tmp_path, engine, **options)
    expected, rows = arrays(tmp_path), history(tmp_path)
    with open(checkpoints(tmp_path)[-1] / "centres.npy", "r+b") as file:
        file.seek(1000)
        file.write(b"flip")
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    assert "whole False" in cli("inspect", tmp_path)
    output = train(faces, tmp_path, engine, **options)
    assert re.search(r"step-00000006 is damaged.*centres\.npy.*step-00000004 is used", output)
    assert_same(arrays(tmp_path), expected)
    assert history(tmp_path) == rows
    text = (tmp_path / "0_hist.log").read_text()
    assert re.findall(r"Iter:(\d+)", text) == list("123456") and text.count("]Accuracy-Flip") == 1
    assert re.findall(r"Epoch:(\d+)", (tmp_path / "result.log").read_text()) == ["0", "1"]
    events = [e for path in sorted(tmp_path.glob("log_tensorboard/*")) for e in LegacyEventFileLoader(str(path)).Load()]
    assert [event.step for event in events if any(v.tag == "loss" for v in event.summary.value)] == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_stays_as_it_is_until_given_more_steps(faces, copy):
    before = arrays(copy)
    assert "finished at step 60" in train(faces, copy, "mxnet", max_update=60, batch_size=16)
    assert_same(arrays(copy), before)
    train(faces, copy, "mxnet", max_update=62, batch_size=16)
    assert [row["step"] for row in metrics(copy)] == [20, 40, 60, 61, 62]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"network": "y1"}, "--network was tiny and is now y1"),
        ({"embedding_size": 32}, "was 64 and is now 32"),
        ({"loss": "cosface"}, "--loss was arcface"),
        ({"optimizer": "adamw"}, "--optimizer was sgd"),
        ({"sub_centres": 3}, "--sub-centres was 1"),
        (None, "the dataset was 138 images.*class count was 23 and is now 3"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(faces, copy, tmp_path, change, message):
    before = contents(copy)
    with pytest.raises(FacemillError, match=f"different run.*{message}"):
        train(faces if change else write_people(tmp_path / "people", list("abc")), copy, "mxnet", **change or {})
    assert contents(copy) == before


def test_models_without_a_usable_checkpoint_are_never_overwritten(faces, copy):
    os.truncate(checkpoints(copy)[-1] / "manifest.json", 50)
    with pytest.raises(FacemillError, match="every checkpoint is damaged"):
        train(faces, copy, "mxnet")
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(FacemillError, match="would be overwritten"):
        train(faces, copy, "mxnet")


def test_a_newer_format_is_refused_and_not_called_damaged(faces, copy):
    path = checkpoints(copy)[-1] / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(FacemillError, match=r"format version 3.*Upgrade"):
        train(faces, copy, "mxnet")


def test_centres_travel_in_chunks(faces, tmp_path, monkeypatch):
    train(faces, tmp_path / "whole", "mxnet", max_update=6)
    monkeypatch.setattr(centre_files, "CHUNK_BYTES", 5 * 64 * 4)
    for callbacks in ("plugins:StopAt4", None):
        train(faces, tmp_path / "chunks", "mxnet", max_update=6, callbacks=callbacks)
    assert_same(arrays(tmp_path / "chunks"), arrays(tmp_path / "whole"))


def test_a_newer_part_is_refused(faces, copy):
    path = checkpoints(copy)[-1] / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["state"]["parts"]["optimizer"]["version"] = 2
    path.write_text(json.dumps(manifest | {"checksum": store._content_checksum(manifest)}))
    with pytest.raises(FacemillError, match=r"version 2 of its part 'optimizer'.*Upgrade"):
        train(faces, copy, "mxnet", max_update=61)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_keeps_loading(tmp_path, engine, version):
    """A fixture is what its version wrote. It must never be regenerated: a new format needs a migration."""
    fixture = shutil.copytree(TESTS / f"fixtures/format-{version}", tmp_path / "fixture")
    people, expected = TESTS / "fixtures/format-1/people", json.loads((fixture / "expected.json").read_text())
    model = facemill.load(checkpoints(fixture / "run")[0], engine=engine)
    assert model.embed(people / "a/0.jpg") == pytest.approx(expected["embedding"], abs=1e-4)
    assert "from step 4" in train(people, fixture / "run", engine, config=fixture / "run.toml")
    assert losses(fixture / "run") == pytest.approx(expected["losses"], rel=1e-3)


def test_a_checkpoint_of_a_module_in_format_2_keeps_loading(tmp_path):
    fixture = shutil.copytree(TESTS / "fixtures/format-2/module", tmp_path / "fixture")
    people, expected = TESTS / "fixtures/format-1/people", json.loads((fixture / "expected.json").read_text())
    model = facemill.load(checkpoints(fixture / "run")[0])
    assert model.embed(people / "a/0.jpg") == pytest.approx(expected["embedding"], abs=1e-4)
    assert "from step 4" in train(people, fixture / "run", "torch", config=fixture / "run.toml", network=None)
    assert losses(fixture / "run") == pytest.approx(expected["losses"], rel=1e-3)


def test_each_rank_of_a_format_1_run_goes_on_with_its_own_statistics(faces, tmp_path, engine):
    whole, stored = tmp_path / "whole", tmp_path / "stored"
    train(faces, stored, engine, 2, callbacks="plugins:StopAt4", **EVERYTHING)
    shutil.copytree(stored, whole)
    as_format_1(stored)
    for folder in (whole, stored):
        train(faces, folder, engine, 2, **EVERYTHING)
    assert_same(arrays(stored), arrays(whole))
    assert (stored / "model-0000.params").read_bytes() == (whole / "model-0000.params").read_bytes()


@pytest.mark.parametrize("engine", ["mxnet", "torch"] if SLOW_TOO else ["mxnet"])
def test_soak(tmp_path, engine):
    struck, _ = soak(tmp_path, engine, count=len(KINDS), seed=0)
    assert struck["kill_inside_a_save"] and struck["move_the_data"]


def test_centres_follow_their_people_into_a_new_pack(tmp_path):
    people = write_people(tmp_path / "people", [f"person{number:02d}" for number in range(20)])
    cli("pack", people, output=tmp_path / "packed")
    train(tmp_path / "packed", tmp_path / "run", "mxnet", max_update=1)
    shutil.rmtree(people / "person03")
    cli("pack", people, output=tmp_path / "packed", overwrite=True)
    output = train(tmp_path / "packed", tmp_path / "run", "mxnet", max_update=2, callbacks="plugins:RecordRanks")
    expected = np.delete(arrays(tmp_path / "run", 1)["centres"], 3, axis=0)
    assert "1 people fewer" in output and (np.load(tmp_path / "run/start-1-0.npy")[0] == expected).all()
