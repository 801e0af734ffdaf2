"""Fine-tuning, and going on with a run of InsightFace's scripts."""

import numpy as np
import pytest
from support import arrays, metrics, pictures, steps, train, write_people

import facemill
from facemill import FacemillError
from facemill.networks.checkpoint import load_model


def test_fine_tuning_starts_from_the_models_weights_and_mean_embeddings(trained, tmp_path, engine):
    people, folder = write_people(tmp_path / "people", list("abcde"), 4, first=100), tmp_path / "run"
    train(people, folder, engine, 2, pretrained=trained, callbacks="plugins:RecordRanks", freeze_bn=True, epochs=1)
    centres = np.concatenate([np.load(folder / f"start-0-{rank}.npy")[0] for rank in range(2)])
    means = np.array(
        [facemill.load(trained).embed(sorted(person.iterdir())).mean(0) for person in sorted(people.iterdir())]
    )
    np.testing.assert_allclose(centres, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-3)
    before, after = load_model(trained / "model_best"), load_model(folder / "model")
    assert after.network == before.network and metrics(folder)[0]["accuracy"] > 0.7
    assert 0 < np.abs(after.weights["conv1_weight"] - before.weights["conv1_weight"]).max() < 0.01


def test_a_network_that_disagrees_with_the_model_is_refused(faces, trained, tmp_path):
    with pytest.raises(FacemillError, match=r"is no y1.*Missing: conv_1_conv2d_weight"):
        train(faces, tmp_path, "mxnet", pretrained=trained, network="y1")
    with pytest.raises(FacemillError, match="embeddings of 64, not --embedding-size 512"):
        train(faces, tmp_path, "mxnet", pretrained=trained, embedding_size=512)


def write_shards(mx, folder, shards):
    """As the original does: one unnamed array in each file."""
    for rank, (centres, momentum) in enumerate(shards):
        mx.nd.save(str(folder / f"{rank}_centers.param"), mx.nd.array(centres))
        mx.nd.save(str(folder / f"{rank}_centers_mom.param"), mx.nd.array(momentum))


def test_a_run_of_the_original_scripts_goes_on(mx, trained, tmp_path, engine):
    labels = [1, 2, 4, 7, 8]
    write_people(tmp_path, [str(label) for label in labels], 1)
    (tmp_path / "a.lst").write_text("".join(f"1\t{label}/0.jpg\t{label}\n" for label in labels))
    shards = np.random.default_rng(0).normal(size=(3, 2, 4, 64)).astype(np.float32)  # 12 rows; the last 3 are padding
    options = {"pretrained": f"{trained}/model,0", "pretrained_centres": tmp_path, "start_step": 500, "max_update": 502}
    options |= {"lr_steps": 100, "backbone_lr": 0.1, "warmup": 0}
    write_shards(mx, tmp_path, shards[:2])
    with pytest.raises(FacemillError, match="have 8 rows, but the dataset's labels need 9"):
        train(tmp_path / "a.lst", tmp_path / "run", engine, **options)
    write_shards(mx, tmp_path, shards)
    train(tmp_path / "a.lst", tmp_path / "run", engine, 2, callbacks="plugins:RecordRanks", **options)
    held = np.concatenate([np.load(tmp_path / f"run/start-500-{rank}.npy") for rank in range(2)], axis=1)
    centres, momentum = np.concatenate(shards, axis=1)[:, labels]
    assert (held[0] == centres).all()
    np.testing.assert_allclose(held[1], momentum / -0.01, rtol=1e-5)
    assert [(row["step"], row["lr"]) for row in metrics(tmp_path / "run")] == [
        (501, pytest.approx(0.01)),
        (502, pytest.approx(0.01)),
    ]
    assert steps(tmp_path / "run") == [502] and arrays(tmp_path / "run")["centres"].shape == (5, 64)


def test_the_input_convention_is_built_into_the_fine_tuned_model(faces, trained, tmp_path, engine):
    options = {"pretrained": trained, "network": "tiny", "backbone_lr": 0, "freeze_bn": True}
    assert "Model input: BGR" in train(faces, tmp_path, engine, bgr=True, max_update=1, **options)
    expected = facemill.load(trained).embedder(pictures()[..., ::-1].copy())
    np.testing.assert_allclose(facemill.load(tmp_path).embedder(pictures()), expected, atol=1e-3)
    with pytest.raises(FacemillError, match="--bgr was True and is now False"):
        train(faces, tmp_path, engine, rgb=True, max_update=2, **options)
