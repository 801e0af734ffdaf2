"""Fine-tuning from one of our runs keeps the centres of the people whom it knows."""

import shutil

import numpy as np
import pytest
from support import arrays, checkpoints, cli, train, write_people

from facemill.evaluation.embedding import unit

RECORDING = {"callbacks": "plugins:RecordRanks", "max_update": 1}


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    root = tmp_path_factory.mktemp("january")
    cli("pack", write_people(root / "photos", list("bcdefghijklm"), 6), output=root / "packed")
    train(root / "packed", root / "run", "mxnet", max_update=60, batch_size=16, log_every=20)
    return root


def first_centres(folder, ranks):
    return np.concatenate([np.load(folder / f"start-0-{rank}.npy")[0] for rank in range(ranks)])


def test_people_are_matched_by_name_though_their_numbers_change(january, tmp_path, engine):
    photos = shutil.copytree(january / "photos", tmp_path / "photos")
    for name in "ce":
        shutil.rmtree(photos / name)
    (photos / "d").rename(photos / "D")
    write_people(photos, ["a"], 6, first=50)
    cli("pack", photos, output=tmp_path / "packed")
    output = train(tmp_path / "packed", tmp_path / "run", engine, 3, pretrained=january / "run", **RECORDING)
    assert "Centres: 10 kept from the pretrained run, 1 new, 2 dropped" in output
    before = dict(zip("bcdefghijklm", unit(arrays(january / "run")["centres"]), strict=True))
    names = np.load(checkpoints(tmp_path / "run")[-1] / "names.npy").tolist()
    after = dict(zip(map(str.lower, names), first_centres(tmp_path / "run", 3), strict=True))
    assert after.keys() - before.keys() == {"a"} and np.linalg.norm(after.pop("a")) == pytest.approx(1)
    for name, centre in after.items():
        np.testing.assert_allclose(centre, before[name], atol=1e-6)


def test_a_name_that_is_someone_elses_now_starts_anew(january, tmp_path):
    photos, centres = shutil.copytree(january / "photos", tmp_path / "photos"), unit(arrays(january / "run")["centres"])
    unlike = "bcdefghijklm"[(centres @ centres[0]).argmin()]
    for old, new in (("b", "x"), (unlike, "b"), ("x", unlike)):
        (photos / old).rename(photos / new)
    output = train(photos, tmp_path / "run", "mxnet", pretrained=january / "run", **RECORDING)
    assert "10 kept" in output and "2 people have a name that the pretrained run knew" in output


def test_a_model_that_is_not_the_checkpoints_gets_none_of_its_centres(january, trained, tmp_path):
    earlier = shutil.copytree(january / "run", tmp_path / "earlier")
    shutil.copy(trained / "model_average-0000.params", earlier)
    output = train(january / "packed", tmp_path / "run", "mxnet", pretrained=earlier, **RECORDING)
    assert "from the pretrained model's mean embeddings" in output and "kept" not in output
