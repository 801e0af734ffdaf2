"""All that a network which is a PyTorch module must get through."""

import sys

import numpy as np
import onnxruntime
import torch
from support import arrays, assert_same, flags, metrics, pictures, run, steps, train

import facemill
from facemill.datasets.images import fit


def check_lifecycle(faces, tmp_path, network, **options):
    """Returns the run folder. Verifying and exporting happen where the tests' modules cannot be imported."""
    options |= {"network": network, "embedding_size": 16, "max_update": 8, "save_every": 3, "batch_size": 4}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert "Engine: torch" in train(faces, whole, None, 2, **options)
    train(faces, broken, None, 2, succeed=False, callbacks="plugins:KillAt7", **options)
    assert steps(broken)[-1] in (3, 6)
    train(faces, broken, None, 2, **options)
    assert_same(arrays(broken), arrays(whole))
    for name in ("model", "model_average", "model_best"):
        assert (broken / f"{name}.safetensors").read_bytes() == (whole / f"{name}.safetensors").read_bytes()
    assert "from step 8" in train(faces, broken, None, **options | {"max_update": 9, "batch_size": 8})
    assert steps(broken)[-1] == 9

    command = [sys.executable, "-c", "from facemill.commands.main import main; main()"]
    said = run([*command, "verify", *flags(model=whole, data_dir=faces)], cwd=tmp_path)
    assert abs(float(said.split("XNorm: ")[1].split()[0]) / metrics(whole)[-1]["holdout/xnorm"] - 1) < 1e-3
    run([*command, "export", *flags(model=whole, output="out.onnx")], cwd=tmp_path)
    model = facemill.load(whole, network=network if network.startswith("own_code") else None)
    images = np.stack([fit(each, model.image_size, resize=True) for each in pictures(3)]).transpose(0, 3, 1, 2)
    images = np.ascontiguousarray(images, np.float32)
    exported = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"data": images})[0]
    assert_same({"x": exported}, {"x": model.torch()(torch.tensor(images)).detach().numpy()}, 1e-4)
    return whole
