"""timm, MLflow and a notebook. `make test-extras` has them, in an environment with NumPy 2 and no MXNet."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from lifecycle import check_lifecycle
from support import ROOT, metrics, pictures, run, train

import facemill
from facemill import FacemillError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="make test-extras runs these")
QUICK = {"batch_size": 2, "max_update": 1, "val_targets": "none", "precision": "fp32", "embedding_size": 8}


def test_a_timm_model_trains_resumes_verifies_and_exports(faces, tmp_path):
    check_lifecycle(faces, tmp_path, "timm:test_resnet", drop_path=0.1)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_efficientnet", "test_nfnet"])
def test_other_kinds_of_timm_model_train(faces, tmp_path, name):
    result = facemill.train(faces, network=f"timm:{name}", models_root=tmp_path, **QUICK | {"precision": "bf16"})
    assert result.model.embed(pictures(3)).shape == (3, 8) and metrics(tmp_path)[0]["gradient_norm"] > 0


def test_a_tag_asks_for_timms_weights_and_their_own_scaling(faces, tmp_path):
    import timm

    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    options = QUICK | {"backbone_lr": 0, "freeze_bn": True}
    ours = facemill.train(faces, network="timm:resnet18.a1_in1k", models_root=tmp_path / "a", **options).model.torch()
    images, features = torch.tensor(pictures(2)).permute(0, 3, 1, 2).float(), []
    ours.network.embedding.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    ours(images)
    mean, deviation = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.forward_features((images / 255 - mean) / deviation).flatten(1)
    assert (features[0] - expected).norm() < 1e-4 * expected.norm()
    bare = facemill.train(faces, network="timm:resnet18", models_root=tmp_path / "b", **options).model.torch()
    assert not torch.equal(bare.network.body.conv1.weight, theirs.conv1.weight)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet188", "Did you mean 'resnet18'"), ("resnet18.a1_in2k", r"mean 'resnet18\.a1_in1k'")]
)
def test_an_unknown_name_gets_the_nearest(faces, tmp_path, name, message):
    with pytest.raises(FacemillError, match=message):
        facemill.train(faces, network=f"timm:{name}", models_root=tmp_path, **QUICK)


def test_the_mlflow_example_logs_one_run_across_a_resume(faces, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    for length in (2, 4):
        callbacks = f"{ROOT}/examples/mlflow_callback.py:MLflow"
        train(faces, tmp_path / "run", "torch", callbacks=callbacks, max_update=length, verify_start=0)
    (logged,) = mlflow.search_runs(output_format="list")
    history = mlflow.MlflowClient().get_metric_history
    losses = {each.step: each.value for each in history(logged.info.run_id, "loss")}
    assert losses == {row["step"]: row["loss"] for row in metrics(tmp_path / "run")} and len(losses) == 4
    assert sorted(each.step for each in history(logged.info.run_id, "holdout/accuracy_flip")) == [0, 2, 4]
    assert logged.info.status == "FINISHED" and logged.data.params["network"] == "tiny"


def test_a_notebook_trains_twice_with_a_class_from_a_cell(faces, tmp_path):
    import nbclient
    from nbformat import v4

    cells = [
        "import facemill, torch",
        "class Net(torch.nn.Sequential):\n"
        "    def __init__(self, size):\n"
        "        super().__init__(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(588, size))",
        f"first = facemill.train({os.fspath(faces)!r}, network=Net, max_update=2, batch_size=4)",
        f"second = facemill.train({os.fspath(faces)!r}, network=Net, max_update=3, batch_size=4)",
        "print(first.step, second.step, second.model.torch()(torch.zeros(1, 3, 112, 112)).shape)",
    ]
    notebook = nbclient.execute(v4.new_notebook(cells=list(map(v4.new_code_cell, cells))), cwd=str(tmp_path))
    assert "from step 2" in "".join(each.get("text", "") for each in notebook.cells[3].outputs)
    assert notebook.cells[4].outputs[0].text == "2 3 torch.Size([1, 512])\n"


def test_a_model_is_fetched_from_the_hub_and_then_found_without_it(tmp_path):
    """A classifier stands in for a face model, so the file is fetched and then refused by its keys."""
    line = [Path(sys.executable).with_name("facemill"), "inspect", "hf:timm/resnet18.a1_in1k"]
    for offline in "01":
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": offline}
        assert "model.safetensors holds another network" in run(line, succeed=False, env=environment)
    assert "cannot fetch hf:timm/absent" in run([*line[:2], "hf:timm/absent"], succeed=False, env=environment)
