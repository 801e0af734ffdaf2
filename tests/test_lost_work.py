"""An error that ends a run saves it first, and mended data lets it go on."""

import shutil
import signal
import sys
import time

import numpy as np
import pytest
from support import (
    ROOT,
    arrays,
    assert_same,
    checkpoints,
    metrics,
    saved_part,
    started,
    steps,
    train,
    train_flags,
    write_people,
)

from facemill import FacemillError
from facemill.datasets import loader
from facemill.datasets.images import BadImage
from facemill.datasets.sources import open_dataset
from facemill.datasets.spot_checks import choose_spots

SHORT = {"max_update": 14, "val_targets": "none"}
LONG = {"max_update": 10**6, "val_targets": "none", "compile": "off"}


@pytest.mark.parametrize("fault", ["moved", "truncated"])
def test_data_that_goes_away_costs_no_step(faces, tmp_path, engine, monkeypatch, fault):
    source = write_people(tmp_path / "source", list("abcdef"), 4) if fault == "moved" else faces
    dataset = shutil.copytree(source, tmp_path / "data")
    commands = {"moved": f"mv {dataset} {tmp_path}/away", "truncated": f"truncate -s 400000 {dataset}/train.rec"}
    monkeypatch.setenv("COMMAND", commands[fault])
    output = train(dataset, tmp_path / "run", engine, 2, succeed=False, callbacks="plugins:RunCommand", **SHORT)
    last = metrics(tmp_path / "run")[-1]["step"]
    assert "was moved, cut short or changed" in output and f"saved at step {last}." in output
    assert steps(tmp_path / "run") == [last] and "left out" not in output and "Traceback" not in output
    for name in ("run", "whole"):
        train(source, tmp_path / name, engine, 2, **SHORT)
    assert_same(arrays(tmp_path / "run"), arrays(tmp_path / "whole"))


def test_a_read_that_fails_once_is_no_bad_image(faces):
    dataset = open_dataset(faces)
    stream, read, failures = loader.Stream(dataset, 0, (112, 112), spots=choose_spots(dataset)), dataset.read, [1]

    def flaky(index):
        if failures and failures.pop():
            raise BadImage("Input/output error")
        return read(index)

    dataset.read = flaky
    labels, bad = np.empty(5, np.int32), {}
    stream.fill(0, np.empty((5, 112, 112, 3), np.uint8), labels, bad)
    assert not bad and not failures and (labels == stream.labels(0, 5)).all()


def test_a_disk_error_on_one_rank_saves_on_all(faces, tmp_path, engine):
    output = train(faces, tmp_path, engine, 2, succeed=False, callbacks="plugins:BreakReading", **SHORT)
    assert "failed on rank 1" in output and "Stale file handle" in output and "Traceback" not in output
    assert steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def test_a_disk_that_hangs_saves_before_the_stall_limit(faces, tmp_path, engine, monkeypatch):
    monkeypatch.setenv("HANG", "1000")
    output = train(faces, tmp_path, engine, 1, False, callbacks="plugins:BreakReading", stall_timeout=6, **SHORT)
    assert "has hung for 3 s. The run is saved at step" in output
    assert steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]


@pytest.mark.parametrize("method", ["backbone.forward", "head._gradient_of_unit", "backbone.backward"])
def test_an_error_inside_one_ranks_step_saves_the_weights_from_before_it(faces, tmp_path, engine, monkeypatch, method):
    monkeypatch.setenv("METHOD", method)
    options = {"callbacks": "plugins:BreakStep", "save_every": 3, "accumulate": 2, "loss": "adaface"}
    output = train(faces, tmp_path, engine, 2, succeed=False, **options, **SHORT)
    assert "step 4 failed on rank 1: MemoryError" in output and steps(tmp_path) == [3, 4]
    assert_same(arrays(tmp_path, 4), arrays(tmp_path, 3))


def test_an_error_in_the_centres_update_saves(faces, tmp_path, engine, monkeypatch):
    monkeypatch.setenv("METHOD", "head.update")
    with pytest.raises(FacemillError, match=r"MemoryError.*saved at step 4"):
        train(faces, tmp_path, engine, callbacks="plugins:BreakStep", **SHORT)


def test_a_young_network_is_saved_after_a_skipped_step(faces, tmp_path, engine, monkeypatch):
    """With its running statistics, a MobileFaceNet of this age gives all faces the same embedding."""
    monkeypatch.setenv("POISON", "4")
    train(faces, tmp_path, engine, network="y1", callbacks="plugins:Poison", max_update=4, val_targets="none")
    assert steps(tmp_path) == [4]


@pytest.mark.parametrize("ending", [{"max_update": 4}, {"callbacks": "plugins:Poison,plugins:StopAt4"}])
def test_a_job_whose_last_step_is_skipped_is_saved(faces, tmp_path, engine, monkeypatch, ending):
    monkeypatch.setenv("POISON", "4")
    output = train(faces, tmp_path, engine, 2, **{"callbacks": "plugins:Poison", "max_update": 9} | ending)
    assert "step 4 had a non-finite loss" in output and steps(tmp_path) == [4]
    assert all(np.isfinite(each).all() for each in arrays(tmp_path).values())


def test_weights_that_an_update_has_ruined_push_out_no_checkpoint(faces, tmp_path, engine):
    with pytest.raises(FacemillError, match=r"5 steps in a row.*last good checkpoint is of step 3"):
        train(faces, tmp_path, engine, callbacks="plugins:RuinAt4", save_every=1, keep_last=1, **SHORT)
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize("signals", [["SIGHUP"], ["SIGINT", "SIGINT"], ["SIGTERM", "SIGINT"]], ids="+".join)
def test_a_hang_up_or_a_double_keystroke_saves(faces, tmp_path, engine, signals):
    folder = tmp_path / "run"
    flags = train_flags(faces, folder, engine, callbacks="plugins:SlowStep", **LONG)
    with started(["env", "--default-signal", sys.executable, ROOT / "train.py", *flags], folder) as job:
        for name in signals:
            job.send_signal(getattr(signal, name))
            time.sleep(0.3)
        assert job.wait(60) == 0, job.output()
    assert steps(folder) == [metrics(folder)[-1]["step"]]


def test_a_stop_file_from_before_the_first_step_is_obeyed(faces, tmp_path, engine):
    (tmp_path / "STOP").touch()
    assert "Stopped after step 1 by the file" in train(faces, tmp_path, engine, **SHORT)
    assert steps(tmp_path) == [1] and not (tmp_path / "STOP").exists()


@pytest.fixture
def stopped_by_bad_images(tmp_path, engine):
    """A run that has stopped at the last of three bad images. One of them is all that the person `c` has."""
    people = write_people(tmp_path / "people", list("abcde"), 12)
    for image in range(1, 12):
        (people / f"c/{image}.jpg").unlink()
    bad = {people / name: (people / name).read_bytes() for name in ("a/1.jpg", "c/0.jpg", "e/7.jpg")}
    for path in bad:
        path.write_bytes(b"junk")
    with pytest.raises(FacemillError, match=r"3 images .* over the limit of 2.*saved at step"):
        train(people, tmp_path / "run", engine, max_bad_images=2, batch_size=2, max_update=30)
    return people, bad


def test_a_run_goes_on_once_its_bad_images_are_mended(stopped_by_bad_images, tmp_path, engine):
    people, bad = stopped_by_bad_images
    with pytest.raises(FacemillError, match="over the limit"):
        train(people, tmp_path / "run", engine, max_bad_images=2, batch_size=2, max_update=30)
    for path, content in bad.items():
        path.write_bytes(content)
    train(people, tmp_path / "run", engine, max_bad_images=2, batch_size=2, max_update=30)
    assert steps(tmp_path / "run")[-1] == 30 and saved_part(checkpoints(tmp_path / "run")[-1], "bad_images") == []


def test_a_run_goes_on_once_its_bad_images_are_deleted(stopped_by_bad_images, tmp_path, engine):
    (people, bad), folder = stopped_by_bad_images, tmp_path / "run"
    step, centres = steps(folder)[-1], arrays(folder)["centres"]
    for path in bad:
        path.unlink()
    options = {"max_bad_images": 2, "batch_size": 2, "max_update": 30, "callbacks": "plugins:RecordRanks"}
    assert "3 images and 1 people fewer" in train(people, folder, engine, **options)
    assert (np.load(folder / f"start-{step}-0.npy")[0] == centres[[0, 1, 3, 4]]).all() and steps(folder)[-1] == 30


@pytest.mark.parametrize("names", ["Verification", "Dashboard", "Counter,plugins:Counter"])
def test_a_callback_keeps_its_state_whatever_it_is_called(faces, tmp_path, engine, names):
    train(faces, tmp_path, engine, max_update=3, callbacks=f"plugins:{names}")
    highest = metrics(tmp_path)[-1]["holdout/accuracy_highest"]
    train(faces, tmp_path, engine, max_update=5, callbacks=f"plugins:{names}")
    assert [row["counted"] for row in metrics(tmp_path)] == [1, 2, 3, 4, 5]
    assert metrics(tmp_path)[-1]["holdout/accuracy_highest"] >= highest
    saved = saved_part(checkpoints(tmp_path)[-1], "callbacks")
    assert list(saved.values()) == [5] * len(names.split(","))


def test_a_state_that_cannot_be_saved_is_an_error_and_costs_no_step(faces, tmp_path, engine):
    with pytest.raises(FacemillError, match=r"LosesItsState is not JSON data.*saved at step 4"):
        train(faces, tmp_path, engine, callbacks="plugins:LosesItsState", save_every=2, **SHORT)
    assert saved_part(checkpoints(tmp_path)[-1], "callbacks") == {"LosesItsState": 2}
