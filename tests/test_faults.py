"""Signals, dead and stalled ranks, non-finite steps, a full disk and bad images, under real mpirun."""

import signal

import pytest
from support import (
    arrays,
    assert_same,
    checkpoints,
    metrics,
    saved_part,
    started,
    steps,
    train,
    train_line,
    write_people,
)

from facemill import FacemillError
from facemill.training import store

LONG = {"max_update": 10**6, "val_targets": "none", "compile": "off"}


@pytest.mark.parametrize(
    "how",
    ["SIGUSR1 to mpirun", "SIGTERM to a rank", "SIGINT to a rank", "SIGTERM to launch", "SIGINT to launch", "file"],
)
def test_a_request_to_stop_saves_with_all_ranks_in_step(faces, tmp_path, engine, how):
    folder = tmp_path / "run"
    line = ["facemill", "launch"] * ("launch" in how) + train_line(faces, folder, engine, **LONG)
    with started(line, folder) as job:
        if how == "file":
            with pytest.raises(FacemillError, match="another job is running"):
                train(faces, folder, engine, **LONG)
            (folder / "STOP").touch()
        else:
            (job.ranks[1] if "rank" in how else job).send_signal(getattr(signal, how.split()[0]))
        assert job.wait(60) == 0, job.output()
    step = metrics(folder)[-1]["step"]
    assert steps(folder) == [step] and not (folder / "STOP").exists()
    store.verify(checkpoints(folder)[0])
    assert all(f"Stopped after step {step} " in (folder / f"{rank}_hist.log").read_text() for rank in range(2))


def test_a_stalled_rank_ends_the_job_and_the_timer_has_saved(faces, tmp_path, engine):
    folder = tmp_path / "run"
    with started(train_line(faces, folder, engine, stall_timeout=5, save_minutes=1e-5, **LONG), folder, 6) as job:
        job.ranks[1].suspend()
        assert job.wait(60) != 0
    assert "no progress for 5 s" in job.output() and steps(folder)


def test_a_non_finite_step_changes_nothing(faces, tmp_path, engine, monkeypatch):
    options = {"save_every": 1, "keep_last": 9, "val_targets": "none", "loss": "adaface", "lr_steps": 99, "warmup": 0}
    monkeypatch.setenv("POISON", "3")
    output = train(faces, tmp_path, engine, 2, max_update=4, callbacks="plugins:Poison", **options)
    assert "step 3 had a non-finite loss" in output and steps(tmp_path) == [1, 2, 3, 4]
    assert_same(arrays(tmp_path, 3), arrays(tmp_path, 2))
    assert saved_part(checkpoints(tmp_path)[-1], "margin")[0] == 3

    # Several in a row stop the run. What the ranks hold then is exactly what they held before.
    monkeypatch.setenv("POISON", "5,6,7")
    both = "plugins:Poison,plugins:RecordAlways"
    output = train(faces, tmp_path, engine, 2, False, max_update=20, max_skipped=3, callbacks=both, **options)
    assert output.count("3 steps in a row had a non-finite loss") == 1 and "--backbone-lr" in output
    assert steps(tmp_path)[-1] == 7
    store.verify(checkpoints(tmp_path)[-1])
    for rank in range(2):
        assert (tmp_path / f"state-4-{rank}").read_bytes() == (tmp_path / f"state-6-{rank}").read_bytes()


def test_a_rate_that_diverges_is_named(faces, tmp_path, engine):
    with pytest.raises(FacemillError, match=r"steps in a row.*learning rate"):
        train(faces, tmp_path, engine, backbone_lr=1e30, warmup=0, **LONG)


def test_a_full_disk_leaves_earlier_checkpoints_whole(faces, tmp_path, engine):
    options = {"max_update": 6, "save_every": 2, "keep_last": 1, "val_targets": "none"}
    output = train(faces, tmp_path, engine, 2, succeed=False, callbacks="plugins:FillDisk", **options)
    assert "cannot save a checkpoint" in output and "step-00000002 is whole" in output and "Traceback" not in output
    assert steps(tmp_path) == [2] and not any(tmp_path.rglob("*.partial"))
    assert "from step 2" in train(faces, tmp_path, engine, **options)


def test_an_error_in_verification_loses_no_training(faces, tmp_path, engine):
    output = train(faces, tmp_path, engine, 2, max_update=4, verify_every=2, callbacks="plugins:BreakVerification")
    assert "failed at step 2, and training goes on: MemoryError" in output and "[holdout][4]Accuracy-Flip" in output


def test_an_error_in_a_users_callback_saves_first(faces, tmp_path, engine):
    output = train(faces, tmp_path, engine, 2, succeed=False, callbacks="plugins:Failing", **LONG)
    assert "the callback Failing failed: ZeroDivisionError" in output and steps(tmp_path) == [2]


def test_bad_images_are_named_once_and_left_out_up_to_the_limit(tmp_path, engine):
    people = write_people(tmp_path / "people", list("abcd"))
    (people / "a/1.jpg").write_bytes(b"")
    (people / "c/2.jpg").write_bytes((people / "c/2.jpg").read_bytes()[:3000])
    output = train(people, tmp_path / "a", engine, 2, max_update=5, max_bad_images=1, max_bad_share=0.17)
    assert output.count("a/1.jpg: not a JPEG") == output.count("c/2.jpg: the JPEG is cut off") == 1
    with pytest.raises(FacemillError, match=r"2 images .* over the limit of 1"):
        train(people, tmp_path / "b", engine, max_update=5, max_bad_images=1)
    assert max(steps(tmp_path / "b"), default=0) < 5
    train(people, tmp_path / "b", engine, max_update=5)
    train(people, tmp_path / "c", engine, max_update=5)
    assert_same(arrays(tmp_path / "b"), arrays(tmp_path / "c"))
