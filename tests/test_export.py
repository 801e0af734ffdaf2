"""Quantised exports, and what an export or a file of embeddings says of itself."""

import hashlib
import json

import numpy as np
import onnx
import pytest
from support import cli, metrics, pictures, write_people

import facemill
from facemill import FacemillError
from facemill.engines.onnx_runtime import OnnxEmbedder
from facemill.evaluation import quantising
from facemill.evaluation.embedding import relative_difference
from facemill.evaluation.models import find_model
from facemill.networks import backbones, onnx_quantise
from facemill.networks.onnx_export import to_onnx


def stated(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


@pytest.mark.parametrize(("precision", "share"), [("fp16", 0.55), ("int8", 0.35)])
def test_a_quantised_file_is_small_and_scores_as_it_says(faces, trained, tmp_path, precision, share):
    full, small = tmp_path / "full.onnx", tmp_path / "small.onnx"
    cli("export", model=trained, output=full)
    output = cli("export", model=trained, output=small, quantise=precision, calibrate=faces, max_loss=0.1)
    assert "images a second" in output and small.stat().st_size < share * full.stat().st_size
    facts = json.loads(stated(small)["quantised"])
    for path, key in ((small, "accuracy"), (full, "accuracy_in_fp32")):
        cli("verify", model=path, data_dir=faces, json=tmp_path / "scores.json")
        assert facts[key]["holdout"] == pytest.approx(
            json.loads((tmp_path / "scores.json").read_text())["holdout"]["accuracy"]
        )
    after, before = (facemill.load(path).embed(list(pictures())) for path in (small, full))
    assert (after * before).sum(1).min() > 0.99 and stated(small)["input_std"] == "1"


@pytest.mark.parametrize(
    ("max_loss", "said"), [(0.005, "on holdout, which is over --max-loss 0.005"), (1, "have a mean cosine of")]
)
def test_nothing_is_written_if_too_much_is_lost(faces, trained, tmp_path, monkeypatch, max_loss, said):
    untrained = to_onnx(backbones.initialise(backbones.build("tiny", 64), 0))
    monkeypatch.setattr(onnx_quantise, "to_fp16", lambda proto: untrained)
    (tmp_path / "m.onnx").write_text("the earlier export")
    options = {"quantise": "fp16", "data_dir": faces, "max_loss": max_loss, "overwrite": True}
    with pytest.raises(FacemillError, match=said):
        cli("export", model=trained, output=tmp_path / "m.onnx", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the earlier export"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"quantise": "int8"}, "needs --calibrate"),
        ({"quantise": "fp16"}, "lfw"),
        ({"max_loss": 0.1}, "--max-loss has no effect without --quantise"),
        ({"far": 0.1}, "--far has no effect without --threshold-from"),
    ],
)
def test_quantising_needs_its_data(trained, tmp_path, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FacemillError, match=said):
        cli("export", model=trained, output="m.onnx", **options)


@pytest.mark.parametrize("name", ["mobilefacenet-y1", "w600k_mbf.onnx"])
def test_published_models_in_int8(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr(quantising, "CALIBRATION_IMAGES", 48)
    model, small = data / "models" / name, tmp_path / "small.onnx"
    full = to_onnx(find_model(str(model)).load())
    equalised = onnx_quantise._equalised(full, pictures())
    expected, found = (OnnxEmbedder(small, proto=each)(pictures()) for each in (full, equalised))
    assert relative_difference(found, expected) < 1e-4
    options = {"calibrate": data / "cfp/not-in-lfw.lst", "data_dir": data / "inputs", "target": "pairs-plain"}
    cli("export", model=model, output=small, quantise="int8", max_loss=0.06, **options)
    assert small.stat().st_size < 0.35 * full.ByteSize()
    assert json.loads(stated(small)["quantised"])["cosine_to_fp32"] > 0.98
    # The insightface package looks for these to know that the file scales its own input.
    assert {node.name[:3] for node in onnx.load(small).graph.node[:8]} >= {"Sub", "Mul"}


def test_an_export_has_its_runs_settings_and_scores_and_no_path(faces, trained, tmp_path):
    cli("export", model=trained, output=tmp_path / "m.onnx")
    facts = stated(tmp_path / "m.onnx")
    settings, last = json.loads(facts["settings"]), metrics(trained)[-1]
    assert (settings["network"], settings["batch_size"], facts["step"]) == ("tiny", 16, "60")
    assert json.loads(facts["scores"])["holdout"]["accuracy_flip"] == last["holdout/accuracy_flip"]
    assert not [value for value in facts.values() if str(faces) in value or str(trained) in value]


def test_embeddings_name_their_model(trained, tmp_path):
    cli("embed", write_people(tmp_path / "people", ["a"]), model=trained, output=tmp_path / "e.npz")
    with np.load(tmp_path / "e.npz") as file:
        assert file["model"] == f"{trained}/model_best,0" and not file["flip"]
        assert file["model_sha256"] == hashlib.sha256((trained / "model_best-0000.params").read_bytes()).hexdigest()
