"""A run that would go on wrongly is refused or stopped, with the cause."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, TESTS, arrays, as_format_1, cli, metrics, mpirun, run, steps, train, train_flags, write_people

from facemill import FacemillError
from facemill.datasets.images import encode
from facemill.datasets.synthetic import draw_face
from facemill.settings import resolve
from facemill.training import store
from facemill.training.health import Health
from facemill.training.metrics import Metrics
from facemill.training.trainer import Outcome


def two_ranks(faces, folder, engine, second=(), **changes):
    """A job whose second rank has other flags, or `second` in front of its command."""
    flags = [train_flags(faces, folder, engine, **{"max_update": 2} | each) for each in ({}, changes)]
    first, other = ([sys.executable, ROOT / "train.py", *each] for each in flags)
    return [*mpirun(1), *first, ":", "-np", 1, *second, *other]


@pytest.mark.parametrize(
    ("changes", "messages"),
    [
        ({"seed": 1, "loss": "cosface"}, ["--seed is 1 on rank 1", "--loss is cosface on rank 1"]),
        ({"backbone_lr": 0.5, "batch_size": 4}, ["--backbone-lr is 0.5 on rank 1", "--batch-size is 4 on rank 1"]),
    ],
)
def test_ranks_with_different_settings_are_refused(faces, tmp_path, engine, changes, messages):
    output = run(two_ranks(faces, tmp_path / "run", engine, stall_timeout=30, **changes), succeed=False)
    assert all(message in output for message in messages) and not (tmp_path / "run").exists()


def test_ranks_with_different_code_are_refused(faces, tmp_path, engine):
    other = shutil.copytree(ROOT, tmp_path / "host/facemill", ignore=shutil.ignore_patterns(".*", "tests", "runs"))
    with (other / "training/margins.py").open("a") as file:
        file.write("EDGE = 0.9\n")
    line = two_ranks(faces, tmp_path / "run", engine, second=["env", f"PYTHONPATH={other.parent}"])
    assert "the checksum of Facemill's code is" in run(line, succeed=False)


def test_ranks_may_differ_in_what_belongs_to_their_host(faces, tmp_path, engine):
    run(two_ranks(faces, tmp_path / "run", engine, workers=2, data_dir=faces))
    assert steps(tmp_path / "run") == [2]


def test_other_images_under_the_same_names_are_another_dataset(tmp_path, engine):
    people = write_people(tmp_path / "people", list("abcd"), 5)
    train(people, tmp_path / "run", engine, max_update=2)
    (people / "a/0.jpg").write_bytes(encode(draw_face(0, 99)))  # a better photo of the same person
    assert "has changed a little" in train(people, tmp_path / "run", engine, max_update=3)
    shutil.rmtree(people)
    write_people(people, list("abcd"), 5, first=50)
    with pytest.raises(FacemillError, match=r"different run.*20 of 20 images tried are no longer in"):
        train(people, tmp_path / "run", engine, max_update=4)


@pytest.mark.parametrize("named", [True, False])
def test_renumbered_people_are_not_given_their_neighbours_centres(tmp_path, named):
    def write_list(people):
        rows = (f"1\t{person}/0.jpg\t{label}\n" for label, person in enumerate(people))
        (tmp_path / "a.lst").write_text("".join(rows))

    people = [f"p{number:02}" if named else str(number) for number in range(30)]
    write_people(tmp_path, people, 1)
    write_list(people)
    train(tmp_path / "a.lst", tmp_path / "run", "mxnet", max_update=2)
    write_list([*people[:28], people[29]])
    if named:
        train(tmp_path / "a.lst", tmp_path / "run", "mxnet", max_update=3, callbacks="plugins:RecordRanks")
        assert (np.load(tmp_path / "run/start-2-0.npy")[0, 28] == arrays(tmp_path / "run", 2)["centres"][29]).all()
    else:
        with pytest.raises(FacemillError, match="class count was 30 and is now 29"):
            train(tmp_path / "a.lst", tmp_path / "run", "mxnet", max_update=3)


def test_a_finished_run_refuses_settings_that_it_would_not_use(faces, tmp_path, engine):
    train(faces, tmp_path, engine, max_update=3)
    config = (tmp_path / "config.json").read_text()
    with pytest.raises(FacemillError, match=r"finished at step 3.*--backbone-lr was None and is now 0\.5"):
        train(faces, tmp_path, engine, max_update=3, backbone_lr=0.5)
    assert "finished at step 3" in train(faces, tmp_path, engine, max_update=3, keep_last=7)
    assert (tmp_path / "config.json").read_text() == config
    train(faces, tmp_path, engine, max_update=4, backbone_lr=0.5)
    assert json.loads((tmp_path / "config.json").read_text())["backbone_lr"] == 0.5
    (tmp_path / "config.json").write_text(config)  # as if the job had died just after its checkpoint
    assert "finished at step 4" in train(faces, tmp_path, engine, max_update=4, backbone_lr=0.5)
    assert json.loads((tmp_path / "config.json").read_text())["backbone_lr"] == 0.5


@pytest.mark.parametrize("length", [8, 200])
def test_a_collapsed_run_stops_and_leaves_no_model(faces, tmp_path, engine, length):
    with pytest.raises(FacemillError, match=r"has collapsed.*same embedding.*--backbone-lr"):
        train(faces, tmp_path, engine, backbone_lr=1000, clip_norm=0, max_update=length, batch_size=16, warmup=0)
    assert metrics(tmp_path)[-1]["step"] <= min(length, 100) and not list(tmp_path.glob("model*"))
    assert "Best" not in (tmp_path / "0_hist.log").read_text()


@pytest.mark.parametrize("length", [61, 64, 100])
def test_a_collapse_leaves_the_good_run_as_it_was(faces, trained, tmp_path, engine, length):
    folder, usual = shutil.copytree(trained, tmp_path / "run"), {"batch_size": 16, "keep_last": 1, "save_every": 1}
    before = {path: path.read_bytes() for path in [*folder.glob("model*"), folder / "config.json"]}
    with pytest.raises(FacemillError, match=r"has collapsed.*last good checkpoint is of step 60"):
        train(faces, folder, engine, max_update=length, lr_steps=999, backbone_lr=1000, clip_norm=0, **usual)
    assert before == {path: path.read_bytes() for path in before}
    assert "finished at step 60" in train(faces, folder, engine, max_update=60, **usual)


def test_embeddings_that_draw_together_slowly_are_no_collapse():
    """As they do at the full margin, while the accuracy rises."""
    health = Health(resolve({}), Metrics(20), scaling=False, may_start_narrow=False)
    for step, spread in enumerate(np.geomspace(1, 0.005, 400)):
        health.take(step, Outcome({"loss": 20, "spread": spread}, gradient_norm=1, loss_scale=1, skipped=False))
    assert health.collapsed_in_a_row == 0 and health.ruin(400, 0.1, 0.004) is None
    assert "collapsed" in health.ruin(400, 0.1, 1e-4)


def test_a_run_that_does_not_learn_says_so(faces, trained, tmp_path, engine):
    assert "not learning: at step 60" in train(faces, tmp_path, engine, backbone_lr=1e-7, max_update=60, log_every=20)
    assert "not learning" not in (trained / "0_hist.log").read_text()


def test_the_loss_without_the_margin_is_logged(faces, tmp_path, engine):
    output = train(faces, tmp_path, engine, max_update=4, margin_ramp=2, val_targets="none")
    first, *later = metrics(tmp_path)
    assert first["loss_without_margin"] == pytest.approx(first["loss"], rel=1e-4)
    assert all(row["loss_without_margin"] < row["loss"] - 1 for row in later)
    assert f"no-margin:{later[-1]['loss_without_margin']:.2f}" in output


def test_the_pretrained_model_may_be_spelled_otherwise_or_move(faces, trained, tmp_path, engine):
    best, folder = shutil.copytree(trained, tmp_path / "best"), tmp_path / "run"
    train(faces, folder, engine, pretrained=best, max_update=1)
    train(faces, folder, engine, pretrained=f"{best}/", max_update=2)
    train(faces, folder, engine, pretrained=f"{best.rename(tmp_path / 'moved')}/model_best,0", max_update=3)
    shutil.rmtree(tmp_path / "moved")
    train(faces, folder, engine, pretrained=f"{tmp_path}/moved/model_best,0", max_update=4)
    with pytest.raises(FacemillError, match=r"different run.*--pretrained was"):
        train(faces, folder, engine, pretrained=f"{folder}/model,0", max_update=5)


def test_a_stored_preset_run_keeps_its_loss_batch_and_folder(faces, tmp_path, engine, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"data_dir": faces, "val_targets": "none"}
    train("glint360k_8GPU", None, engine, loss="arcface", batch_size=64, max_update=1, **options)
    as_format_1(tmp_path / "runs/glint360k_8GPU-tiny-arcface")
    output = train("glint360k_8GPU", None, engine, batch_size=None, max_update=2, **options)
    assert "loss arcface" in output and "global batch 64," in output and "from step 1" in output
    assert "from step 2" in train("glint360k_8GPU", None, engine, batch_size=None, max_update=3, **options)
    output = train("glint360k_8GPU", "new", engine, batch_size=None, max_update=1, **options)
    assert "loss cosface" in output and "global batch 512," in output


@pytest.mark.parametrize(("preset", "linear"), [("emore", 0.1), ("ms1mv3", 0.00365)])
def test_a_preset_starts_an_iresnet_as_its_published_run_does(faces, tmp_path, preset, linear):
    options = {"network": "r18", "embedding_size": 8, "batch_size": 2, "max_update": 1, "backbone_lr": 0}
    train(preset, tmp_path, "torch", data_dir=faces, val_targets="none", **options)
    weights = arrays(tmp_path)
    deviations = [values.std() for name, values in weights.items() if re.fullmatch(r"arg:.*conv.*_weight", name)]
    assert len(deviations) == 21 and deviations == pytest.approx([0.1] * 21, rel=0.1)
    assert weights["arg:pre_fc1_weight"].std() == pytest.approx(linear, rel=0.02)


def test_a_holdout_whose_people_were_trained_on_is_named(tmp_path, engine):
    people = write_people(tmp_path / "people", [f"person{number}" for number in range(10)], 4)
    cli("pack", people, output=tmp_path / "packed", holdout=4)
    assert "trained on" not in train(tmp_path / "packed", tmp_path / "fair", engine, max_update=1)
    assert "trained on" not in cli("verify", model=tmp_path / "fair", data_dir=tmp_path / "packed")
    said = "was trained on 4 of the people in"
    assert said in train(people, tmp_path / "all", engine, max_update=1, data_dir=tmp_path / "packed")
    assert said in train(tmp_path / "packed", tmp_path / "tuned", engine, max_update=1, pretrained=tmp_path / "all")
    for name in ("all", "tuned"):
        assert said in cli("verify", model=tmp_path / name, data_dir=tmp_path / "packed")


def test_a_run_of_format_1_goes_on_without_the_bad_image_that_it_met(tmp_path):
    fixture = shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "fixture")
    os.remove(fixture / "people/b/1.jpg")
    with pytest.raises(FacemillError, match="different run"):  # nothing shows that this is the same data
        train(fixture / "people", fixture / "run", "mxnet", config=fixture / "run.toml")
    path = next(fixture.glob("run/checkpoints/*/manifest.json"))
    manifest = json.loads(path.read_text())
    manifest["state"]["bad_images"] = [3]
    path.write_text(json.dumps(manifest | {"checksum": store._content_checksum(manifest)}))
    with pytest.raises(FacemillError, match="different run"):  # one bad image does not explain three that are gone
        train(write_people(tmp_path / "others", list("abc"), 1), fixture / "run", "mxnet", config=fixture / "run.toml")
    train(fixture / "people", fixture / "run", "mxnet", config=fixture / "run.toml")
    assert steps(fixture / "run")[-1] == 7 and np.isfinite(arrays(fixture / "run")["centres"]).all()


def test_a_run_of_format_1_goes_on_without_the_kinds_of_image_that_it_did_not_read(tmp_path):
    fixture = shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "fixture")
    Image.fromarray(draw_face(0, 9)).save(fixture / "people/a/scan.tiff")
    for length in (5, 7):
        output = train(fixture / "people", fixture / "run", "mxnet", config=fixture / "run.toml", max_update=length)
        assert "6 images of 3 classes" in output and steps(fixture / "run")[-1] == length
