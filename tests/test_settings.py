"""Flags, config files, the recipe, the choice of engine and the memory estimate."""

import types

import pytest
from support import cli

from facemill import FacemillError
from facemill.default import DATASETS
from facemill.engines import choice
from facemill.engines.launch import VARIABLES, Launch
from facemill.networks import backbones
from facemill.settings import FIELDS, complete, flag, resolve
from facemill.training import capacity
from facemill.training.optimizers import AdamW
from facemill.training.recipe import plan


def recipe(dataset="emore", ranks=8, images=1_000_000, classes=50_000, resume=(), **flags):
    return plan(complete(resolve({"dataset": dataset, **flags}).typed, ranks), images, classes, ranks, *resume)


def test_a_preset_at_its_own_batch_is_the_published_schedule():
    emore = recipe()
    assert (emore.steps(emore.total), emore.backbone_lr, emore.warmup, emore.scale) == (180_000, 0.1, 0, 64)
    factors = [emore.rate_factor(512 * steps) for steps in (0, 99_999, 100_000, 160_000)]
    assert factors == pytest.approx([1, 1, 0.1, 0.01])
    linear = recipe("ms1mv3", 16, DATASETS["ms1mv3"].images)
    assert (linear.total, linear.schedule, linear.clip_norm) == (20 * 5_179_510, "linear", 5)


@pytest.mark.parametrize("name", [name for name, preset in DATASETS.items() if preset.images])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_a_preset_alone_is_the_published_run(name, ranks):
    settings = complete({"dataset": name}, ranks)
    planned = plan(settings, DATASETS[name].images, DATASETS[name].classes, ranks)
    by_arcface_torch = name in ("ms1mv3", "webface4m", "webface12m", "webface42m")
    assert settings.batch_size == (128 if by_arcface_torch else 64)
    assert planned.batch == (1024 if by_arcface_torch or name == "glint360k_16GPU" else 512)
    assert (planned.backbone_lr, planned.warmup, planned.ramp) == (0.1, 0, 0)
    assert settings.loss == ("arcface" if name in ("webface", "emore", "ms1mv3") else "cosface")


@pytest.mark.parametrize(("ranks", "accumulate", "rate"), [(4, 1, 0.05), (16, 1, 0.2), (16, 4, 0.4)])
def test_a_preset_keeps_its_images_at_another_batch(ranks, accumulate, rate):
    scaled = recipe(ranks=ranks, batch_size=64, accumulate=accumulate)
    assert (scaled.total, scaled.drops) == (180_000 * 512, [100_000 * 512, 160_000 * 512])
    assert scaled.backbone_lr == pytest.approx(rate) and scaled.rate_factor(0) < 0.01
    assert f"{180_000 * 512 // scaled.batch:,} steps" in scaled.describe(5_822_653, 0, 0)


def test_a_preset_cut_to_fewer_epochs_still_lowers_its_rate():
    assert recipe(epochs=9).drops == [5_000_000, 8_000_000]


def test_flags_are_taken_as_typed():
    typed = recipe(ranks=64, max_update="1000", lr_steps="10, 20", backbone_lr="0.3", warmup="0")
    assert (typed.total, typed.drops, typed.warmup) == (4096_000, [40960, 81920], 0)
    assert typed.backbone_lr == typed.memory_bank_lr == 0.3


def test_a_resume_at_another_batch_keeps_its_place():
    first = recipe("x.rec", 2, max_update=100, lr_steps="80")
    again = recipe("x.rec", 4, resume=(50, 6400, first), max_update=100, lr_steps="80")
    assert (again.total, again.drops, again.warmup, again.ramp) == (first.total, first.drops, first.warmup, first.ramp)
    longer = recipe("x.rec", 4, resume=(50, 6400, first), max_update=200)
    assert longer.steps(longer.total, 50, 6400) == 200


def test_small_runs_get_a_gentler_loss_and_large_ones_the_textbook():
    small, large = recipe("x.rec", 1, 5000, 300), recipe("x.rec")
    assert 16 <= small.scale < 32 and small.margin_factor(0) == 0 and small.margin_factor(small.total) == 1
    assert (large.scale, large.ramp) == (64, 0)


@pytest.mark.parametrize(("schedule", "quarter"), [("linear", 0.75), ("cosine", 0.853553), ("step", 1)])
def test_schedules(schedule, quarter):
    planned = recipe("x.rec", 1, max_update=110, warmup=10, schedule=schedule)
    factors = [planned.rate_factor(64 * step) for step in range(110)]
    assert factors[:10] == pytest.approx([n / 10 for n in range(1, 11)]) and factors[35] == pytest.approx(quarter)
    assert factors[10:] == sorted(factors[10:], reverse=True) and 0 < factors[-1] < 0.011


def test_flags_win_over_the_config_file(tmp_path):
    text = (
        "\ufeff# a run\r\nBatch-Size = 8\r\nepochs = 3\r\nlr_steps = [4, 6]\r\nloss = 'CosFace'\r\ndataset = 'a\\b.rec'"
    )
    (tmp_path / "c.toml").write_bytes(text.encode())
    settings = resolve({"max_update": "9", "seed": None}, tmp_path / "c.toml")
    assert (settings.batch_size, settings.epochs, settings.max_update, settings.lr_steps) == (8, None, 9, (4, 6))
    assert (settings.m3, settings.dataset) == (0.4, "a/b.rec")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 4", "Did you mean 'batch_size'"),
        ("verbose = 4", "called verify_every"),
        ("batch_size = 2.5", "must be a whole number"),
        ("batch_size = true", "must be a whole number"),
        ("sample_ratio = 0", "must be above 0"),
        ("backbone_lr = nan", "must be a number"),
        ("network = 'r51'", "must be one of r18"),
        ("[train]\nseed = 1", "top level"),
        pytest.param("seed = " + "[" * 5000, "too deep a nesting", id="deep"),
        pytest.param("seed = " + "9" * 400, "must be a whole number", id="huge"),
        ("my settings\nseed = 1", "not valid TOML.*line 1"),
        ('dataset = "C:\\users\\x"', "single quotes"),
    ],
)
def test_a_mistake_in_the_config_file(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(FacemillError, match=rf"c\.toml.*{message}"):
        resolve({}, tmp_path / "c.toml")


def test_every_setting_is_a_flag():
    text = cli("train", "--help")
    assert all(f"{flag(name)} " in text for name in FIELDS)


def test_a_config_file_can_name_only_a_callback(tmp_path):
    with pytest.raises(FacemillError, match="not a subclass"):
        cli("train", callbacks="os:abort", models_root=tmp_path)


H100, V100 = choice.Gpu("H100", 9.0), choice.Gpu("V100", 7.0)


def machine(monkeypatch, gpus, packages):
    monkeypatch.setattr(choice, "gpus", lambda: gpus)
    monkeypatch.setattr(choice, "version", lambda name: "1" if name in packages else None)
    monkeypatch.setattr(choice, "installed", lambda name: any(each.startswith(name) for each in packages))


@pytest.mark.parametrize(
    ("gpus", "packages", "chosen"),
    [
        ([], ["mxnet", "torch"], ("mxnet", False)),
        ([], ["torch"], ("torch", False)),
        ([V100], ["mxnet-cu112", "torch"], ("mxnet", True)),
        ([V100], ["mxnet", "torch"], ("torch", True)),
        ([H100], ["mxnet-cu112", "torch"], ("torch", True)),
    ],
)
def test_the_default_engine(monkeypatch, gpus, packages, chosen):
    machine(monkeypatch, gpus, packages)
    assert choice.choose("auto", "auto", Launch()) == chosen


def test_engines_that_cannot_do_the_job(monkeypatch):
    machine(monkeypatch, [H100], ["mxnet-cu112"])
    with pytest.raises(FacemillError, match=r"cannot drive the H100.*--engine torch"):
        choice.choose("auto", "auto", Launch())
    with pytest.raises(FacemillError, match=r"need Horovod.*make install"):
        choice.choose("mxnet", "cpu", Launch("mpirun", 0, 2))


def test_a_slurm_batch_script_alone_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert Launch.detect().size == 1
    for name, value in zip(VARIABLES["mpirun"], "5814", strict=True):
        monkeypatch.setenv(name, value)
    assert Launch.detect() == Launch("mpirun", 5, 8, 1, 4)


def test_memory_is_estimated_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(capacity, "host_memory", lambda _: 100e9)

    def place(gpu, classes, **flags):
        engine = types.SimpleNamespace(gpu=gpu, world=Launch(size=8), launch=None, memory=lambda: 16e9)
        engine.precision = lambda _: "fp16"
        return capacity.place(
            resolve({"dataset": "100w", **flags}), engine, backbones.build("r50", 512), classes, slots=1
        )

    assert place(0, 1_000_000) is False
    assert place(0, 100_000_000, sample_ratio=0.1) is True
    assert [place(0, 4_000_000, sample_ratio=0.1, sub_centres=count) for count in (1, 8)] == [False, True]
    with pytest.raises(FacemillError, match=r"does not fit.*--sample-ratio 0\.\d.*; or \d+ ranks"):
        place(None, 22_000_000)


def test_a_vit_gets_its_published_recipe():
    settings = complete(resolve({"dataset": "webface42m", "network": "vit_b"}).typed, ranks=64)
    images = DATASETS["webface42m"].images
    planned = plan(settings, images, DATASETS["webface42m"].classes, 64, usual_rate=AdamW.rate)
    assert (settings.optimizer, settings.weight_decay, settings.decay_norms) == ("adamw", 0.1, True)
    assert (settings.m2, settings.m3, settings.sample_ratio, settings.drop_path) == (0, 0.4, 0.3, 0.05)
    assert (planned.batch, planned.total, planned.warmup) == (24_576, 40 * images, 4 * images)
    assert (planned.backbone_lr, planned.schedule, planned.clip_norm, planned.scale) == (1e-3, "linear", 5, 64)
    with_sgd = resolve({"dataset": "x.rec", "network": "vit_t", "optimizer": "SGD"})
    assert (with_sgd.weight_decay, resolve({"network": "ir_18"}).dropout) == (5e-4, 0.4)
