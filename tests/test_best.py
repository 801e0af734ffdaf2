"""Which model is the best, and which checkpoints are kept."""

import shutil

import pytest
from support import as_format_1, assert_same, checkpoints, cli, metrics, steps, train

from facemill.callbacks import verification
from facemill.datasets.pairs import read_pairs, write_pairs
from facemill.networks.checkpoint import load_model


def script_scores(monkeypatch, values):
    scores, figures = iter(values), verification.accuracy_figures
    monkeypatch.setattr(
        verification, "accuracy_figures", lambda *given: figures(*given) | {"accuracy_flip": next(scores)}
    )


def best_model(folder):
    return (folder / "model_best-0000.params").read_bytes()


def model_of(folder, step):
    return (folder / f"checkpoints/step-{step:08d}/model_average-0000.params").read_bytes()


def write_other_set(faces, path):
    pairs = read_pairs(faces / "holdout.bin")
    write_pairs(path, [pairs.images[index] for index in pairs.pairs[:20].ravel()], pairs.same[:20])
    return path


def test_retention_keeps_the_last_and_the_best_across_a_resume(faces, tmp_path, engine, monkeypatch):
    script_scores(monkeypatch, [0.6, 0.9, 0.5, 0.9, 0.7, 0.8, 0.5, 0.6])
    options = {"verify_every": 1, "save_every": 1, "keep_last": 2, "keep_best": 3}
    train(faces, tmp_path, engine, max_update=5, **options)
    assert steps(tmp_path) == [2, 4, 5]
    output = train(faces, tmp_path, engine, max_update=8, **options)
    assert steps(tmp_path) == [2, 4, 6, 7, 8] and "[8]Accuracy-Highest: 0.90000" in output
    assert_same(
        load_model(tmp_path / "model_best").weights, load_model(checkpoints(tmp_path)[1] / "model_average").weights
    )


def test_a_job_without_verification_does_not_forget_the_best(faces, tmp_path, engine, monkeypatch):
    script_scores(monkeypatch, [0.9, 0.6])
    train(faces, tmp_path, engine, max_update=1, keep_last=1)
    train(faces, tmp_path, engine, max_update=2, keep_last=1, val_targets="none")
    assert "Best Accuracy-Flip: 0.90000 at step 1" in train(faces, tmp_path, engine, max_update=3, keep_last=1)
    assert steps(tmp_path) == [1, 3] and best_model(tmp_path) == model_of(tmp_path, 1)
    assert "0.90000 (step-00000001)" in cli("inspect", tmp_path)


@pytest.mark.parametrize(("again", "later", "winner"), [(0.5, 0.6, 2), (0.7, 0.6, 1)])
def test_a_rebuilt_set_scores_the_best_model_again(faces, tmp_path, engine, monkeypatch, again, later, winner):
    script_scores(monkeypatch, [0.9, again, later])
    pairs, folder = shutil.copy(faces / "holdout.bin", tmp_path / "mine.bin"), tmp_path / "run"
    train(faces, folder, engine, max_update=1, val_targets=pairs)
    output = train(faces, folder, engine, max_update=2, val_targets=write_other_set(faces, pairs))
    assert f"Best Accuracy-Flip: {max(again, later):.5f} at step {winner}" in output
    assert f"[2]Accuracy-Highest: {max(again, later):.5f}" in output and best_model(folder) == model_of(folder, winner)


def test_the_best_model_outlives_its_checkpoint_a_new_name_and_a_change_of_sets(faces, tmp_path, monkeypatch):
    script_scores(monkeypatch, [0.9, 0.6, 0.8, 0.7])
    folder = tmp_path / "run"
    train(faces, folder, "mxnet", max_update=1)
    best = best_model(folder)
    train(faces, folder, "mxnet", max_update=2, val_targets=shutil.copy(faces / "holdout.bin", tmp_path / "copy.bin"))
    shutil.rmtree(checkpoints(folder)[0])
    output = train(faces, folder, "mxnet", max_update=3, val_targets=write_other_set(faces, tmp_path / "other.bin"))
    assert "0.80000 at step 1" in output and best_model(folder) == best


def test_the_best_of_a_run_stored_by_release_0_1_0_stays_the_best(faces, tmp_path, engine, monkeypatch):
    script_scores(monkeypatch, [0.9, 0.6, 0.9, 0.6, 0.7])
    train(faces, tmp_path, engine, max_update=2, verify_every=1)
    as_format_1(tmp_path, best=[0.9, 1], scored_by=["holdout"], callbacks={"Verification": {"holdout": 0.9}})
    output = train(faces, tmp_path, engine, max_update=3, keep_last=1)
    assert "[3]Accuracy-Highest: 0.90000" in output and "Best Accuracy-Flip: 0.90000 at step 1" in output
    assert steps(tmp_path) == [1, 3] and best_model(tmp_path) == model_of(tmp_path, 1)


@pytest.mark.parametrize("after", [0.7, 0.95])
def test_fine_tuning_ends_with_before_and_after(faces, trained, tmp_path, engine, monkeypatch, after):
    script_scores(monkeypatch, [0.9, 0.6, after])
    assert "[holdout][0]Accuracy-Flip: 0.90000" in train(faces, tmp_path, engine, pretrained=trained, max_update=1)
    output = train(faces, tmp_path, engine, pretrained=trained, max_update=2)
    assert f"holdout: 0.90000 before fine-tuning, {after:.5f} after" in output
    assert ("Best" in output, "has not beaten the starting model" in output) == (after > 0.9, after < 0.9)


def test_all_ranks_score_the_best_model_and_the_start_on_a_new_set(faces, trained, tmp_path, engine):
    folder, other = tmp_path / "run", write_other_set(faces, tmp_path / "other.bin")
    train(faces, folder, engine, pretrained=trained, max_update=2)
    earlier, start = (cli("verify", model=each, target=other).split("Flip: ")[1][:7] for each in (folder, trained))
    output = train(faces, folder, engine, 2, pretrained=trained, max_update=3, val_targets=other)
    assert f"from step 2, scores {earlier} on this job's" in output and f"other: {start} before fine-tuning" in output
    assert metrics(folder)[-1]["other/accuracy_highest"] >= float(earlier) - 1e-5
