"""facemill.train, what callbacks see, users' margins and augmentations, and the examples."""

import json
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import ROOT, arrays, assert_same, flags, losses, metrics, mpirun, pictures, run, steps, train

import facemill
from facemill import FacemillError
from facemill.imports import import_object

QUICK = {"network": "tiny", "batch_size": 6, "max_update": 2, "log_every": 1, "precision": "fp32"}
GUEST = """
import json, logging, os, random, signal, sys, threading, warnings
import numpy, torch, facemill, facemill.train

def process():
    logger = logging.getLogger("facemill")
    return repr([
        sorted(os.environ.items()), sys.path, os.sched_getaffinity(0), os.getcwd(),
        [signal.getsignal(each) for each in signal.valid_signals()],
        logger.handlers, logger.level, logger.propagate, logging.root.handlers, logging.root.manager.disable,
        random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        torch.get_num_threads(),
    ])

signal.signal(signal.SIGTERM, print)
torch.set_num_threads(2)
before, options = process(), json.loads(sys.argv[1])
results = [facemill.train(**options | more) for more in json.loads(sys.argv[2])]
vectors = [each.model.embed(numpy.zeros((112, 112, 3), numpy.uint8)).tolist() for each in results]
assert process() == before, "the process has changed"
print(json.dumps([[each.step for each in results], vectors]))
"""


@pytest.mark.parametrize("ranks", [None, 2])
def test_several_runs_in_one_process_leave_it_as_it_was(faces, tmp_path, engine, ranks, monkeypatch):
    options = QUICK | {"dataset": str(faces), "engine": engine, "dropout": 0.2, "callbacks": ["plugins:Counter"]}
    a, b = ({"models_root": str(tmp_path / name)} for name in "ab")
    calls = [a, b | {"embedding_size": 8}, a | {"max_update": 3}]
    for name in [name for name in os.environ if name.startswith(("OMP_NUM", "MXNET", "HOROVOD"))]:
        monkeypatch.delenv(name)
    output = run(
        [*(mpirun(ranks) if ranks else []), sys.executable, "-c", GUEST, json.dumps(options), json.dumps(calls)]
    )
    first, *others = map(json.loads, re.findall(r"\[\[2, 2, 3\].*?\]\]\]", output))
    assert others == [first] * ((ranks or 1) - 1) and list(map(len, first[1])) == [64, 8, 64]
    assert [row["counted"] for row in metrics(tmp_path / "a")] == [1, 2, 3]


def test_python_trains_as_the_command_does_also_in_a_thread(faces, tmp_path, engine):
    train(faces, tmp_path / "command", engine, **QUICK)
    with ThreadPoolExecutor(1) as pool:
        options = QUICK | {"engine": engine, "batch_size": np.int64(6), "val_targets": [faces / "holdout.bin"]}
        result = pool.submit(facemill.train, faces, models_root=tmp_path / "python", **options).result()
    assert_same(arrays(result.folder), arrays(tmp_path / "command"))
    assert result.finished and result.scores == {"holdout": metrics(result.folder)[-1]["holdout/accuracy_flip"]}
    expected = facemill.load(result.folder, engine=engine).embed(pictures())
    facemill.train(
        faces, models_root=result.folder, **options | {"max_update": 9}
    )  # the first result stays what it was
    np.testing.assert_allclose(result.model.embed(pictures()), expected, atol=1e-6)


def test_ctrl_c_saves_and_then_reaches_the_caller(faces, tmp_path, request):
    class Interrupt(facemill.Callback):
        def after_step(self, run):
            if run.step == 2:
                signal.raise_signal(signal.SIGINT)

    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with pytest.raises(KeyboardInterrupt):
        facemill.train(faces, models_root=tmp_path, callbacks=[Interrupt], **QUICK | {"max_update": 50})
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 4}, "Did you mean 'batch_size'"),
        ({"lr": 0.1}, "is called backbone_lr"),
        ({"callbacks": [print]}, "not a subclass of facemill.callbacks.Callback"),
        ({"loss": 0.5}, "is a float, not a function"),
        ({"loss": lambda c: c - random.random()}, "other values for the same cosines"),
        ({"loss": lambda c: c - c.mean()}, "other values for the same cosines"),
        ({"loss": lambda c: np.log(c)}, "not finite at the cosine"),
        ({"loss": lambda c: -c}, "must rise"),
        ({"loss": lambda c: 64 * c}, "Leave the scale to --scale"),
        ({"loss": lambda c, labels: c}, "fails on an array of cosines"),
        ({"loss": "curricularface", "scale": 100}, "--scale must be at most 64"),
        ({"augment": lambda image: image / 255}, "must return a uint8 RGB image"),
        (
            {"augment": lambda image, _: image ^ np.random.randint(9, size=1, dtype=np.uint8)},
            "other images for the same",
        ),
        ({"augment": lambda image: image ^ np.uint8(os.urandom(1)[0])}, "other images for the same"),
        ({"optimizer": "adamw", "momentum": 0.8}, "no effect on the optimiser adamw"),
    ],
)
def test_mistakes_are_named_before_the_first_step(faces, tmp_path, options, message):
    with pytest.raises(FacemillError, match=message):
        facemill.train(faces, models_root=tmp_path, **QUICK | options)
    assert not steps(tmp_path)


def test_a_users_margin_trains_as_the_built_in_one_that_it_spells(faces, tmp_path, engine):
    for name, loss in (("built-in", "cosface"), ("own", lambda cosines: cosines - 0.4)):
        options = QUICK | {"max_update": 3, "backbone_lr": 0.001, "margin_ramp": 2}
        facemill.train(faces, models_root=tmp_path / name, engine=engine, loss=loss, **options)
    assert losses(tmp_path / "own") == pytest.approx(losses(tmp_path / "built-in"), rel=1e-4)


def test_an_augmentation_is_used_and_its_failure_saves_the_run(faces, tmp_path):
    seen = []

    def black(image, random):
        seen.append(random.random())
        return image * (0 if len(seen) < 100 else 1 // 0)

    class Watch(facemill.Callback):
        def start(self, run):
            self.batch = run.loader._queue[0].result()

    with pytest.raises(FacemillError, match=r"augmentation.*black failed.*ZeroDivision"):
        facemill.train(
            faces, models_root=tmp_path, augment=black, callbacks=[watch := Watch()], **QUICK | {"max_update": 50}
        )
    assert not watch.batch.images[0].any() and len(set(seen[49:])) == len(seen[49:])


def test_callbacks_see_the_starting_scores_also_after_a_resume(faces, trained, tmp_path):
    class Watch(facemill.Callback):
        def start(self, run):
            self.row, self.start_scores = dict(run.metrics.row), run.starting_scores

        def finish(self, run):
            self.best, self.vectors = run.best_scores, run.model().embed(pictures())

    first, second = Watch(), Watch()
    for watch, length in ((first, 1), (second, 2)):
        result = facemill.train(faces, pretrained=trained, max_update=length, models_root=tmp_path, callbacks=[watch])
    expected = {"holdout": metrics(trained)[-1]["holdout/accuracy_highest"]}
    assert first.start_scores == second.start_scores == expected and second.best == result.scores
    assert first.row["holdout/accuracy_flip"] == expected["holdout"]
    np.testing.assert_allclose(second.vectors, facemill.load(tmp_path / "model_average").embed(pictures()), atol=1e-6)


def test_the_reference_page_lists_only_what_a_run_has(faces, tmp_path):
    names = set(re.findall(r"`run\.(\w+)", (ROOT / "docs/callbacks.md").read_text()))

    class Look(facemill.Callback):
        def start(self, run):
            self.missing = [name for name in names if not hasattr(run, name)]

    facemill.train(faces, models_root=tmp_path, callbacks=[look := Look()], **QUICK)
    assert len(names) > 15 and not look.missing


def test_pytorch_may_be_imported_after_horovod(faces, tmp_path):
    assert "torch says 3" in train(faces, tmp_path, "mxnet", 2, max_update=2, callbacks="plugins:ImportsTorchLate")


def test_a_users_module_may_share_its_name_with_a_folder_of_the_checkout(faces, tmp_path):
    (tmp_path / "training.py").write_text("def margin(cosines): return cosines - 0.1")
    line = [sys.executable, ROOT / "train.py", *flags(dataset=faces, loss="training:margin", **QUICK)]
    run(line, cwd=tmp_path)
    assert steps(next(tmp_path.glob("runs/*-tiny-training_margin"))) == [2]


@pytest.mark.parametrize("name", ["my_network", "my_margin", "my_optimizer", "my_augmentation"])
def test_each_example_learns_by_the_line_at_its_top(faces, tmp_path, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = (ROOT / f"examples/{name}.py").read_text().split('"""')[1].split()[2:]
    given = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    train(faces, tmp_path, None, epochs=20, batch_size=24, log_every=10, **given)
    assert metrics(tmp_path)[-1]["accuracy"] > 0.8


def test_the_python_example(faces, tmp_path):
    output = run([sys.executable, ROOT / "examples/from_python.py", faces, 1], cwd=tmp_path)
    assert re.search(r"(mild|strong) \{'holdout': 0\.\d+\} torch.Size\(\[2, 64\]\)", output)


def test_a_finished_run_does_not_pass_for_one_with_edited_code(faces, tmp_path):
    def once(margin, brightest):
        code = f"def margin(cosines): return cosines - {margin}\ndef clip(image): return image.clip(0, {brightest})"
        (tmp_path / "edited.py").write_text(code)
        given = flags(dataset=faces, loss="edited:margin", augment="edited:clip", **QUICK)
        return [sys.executable, "-B", ROOT / "train.py", *given]

    run(once(0.2, 200), cwd=tmp_path)
    assert "finished at step 2. Raise" in run(once(0.2, 200), cwd=tmp_path)
    output = run(once(0.4, 100), succeed=False, cwd=tmp_path)
    assert "degrees was 0.6661, 0.3002, -0.2000 and is now 0.4661" in output and "code of --augment was" in output


def test_two_files_of_one_name_are_two_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "json.py").write_text(f"value = {folder!r}")
    specs = ("a/json.py:value", "b\\json.py:value", f"{tmp_path}/a/json.py:value")
    assert [import_object(spec, "network", [str(tmp_path)]) for spec in specs] == ["a", "b", "a"]
    assert sys.modules["json"] is json


def test_an_augmentation_that_does_nothing_is_named(faces, tmp_path, capsys):
    facemill.train(faces, models_root=tmp_path, augment=lambda image: image, **QUICK)
    assert "changed none of 24 trial images" in capsys.readouterr().out
