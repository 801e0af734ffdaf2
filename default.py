"""Every setting of `facemill train` with its default, and the dataset, network and loss presets.

Each setting is a flag (`batch_size` is `--batch-size`) and a key of the `--config` file. Flags win over the file,
and the file over this module. A value that depends on the data is None here, and `training/recipe.py` resolves it;
the log says what was chosen. Step counts and rates that you give are taken as typed.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from facemill.networks.vits import VITS


@dataclass(frozen=True)
class Preset:
    """A well-known dataset and its published run, whose schedule holds at the global batch `batch`."""

    classes: int
    images: int  # 0 for random data, which is for speed tests
    batch: int
    batch_size: int = 64  # on each GPU
    steps: int = 0  # with a tenfold drop of the rate at each of `drops`...
    drops: tuple[int, ...] = ()
    epochs: int = 0  # ...or this many epochs with linear decay and clipping
    val_targets: tuple[str, ...] = ("lfw", "cfp_fp", "agedb_30")
    loss: str = "arcface"
    sample_ratio: float = 1.0
    folder: str = ""  # what the download is called, if not by the preset's name
    convolution_deviation: float = 0.1  # of an IResNet's first weights
    linear_deviation: float = 0.1


_GLINT_SETS = ("agedb_30", "calfw", "cfp_ff", "cfp_fp", "cplfw", "lfw", "vgg2_fp")
_EMORE_SETS = ("agedb_30", "cfp_fp", "lfw")
_short = partial(Preset, batch=512, steps=32_000, drops=(20_000, 28_000))
_glint = partial(Preset, 360_232, 17_091_657, loss="cosface", folder="glint360k")
_arcface_torch = partial(Preset, batch=1024, batch_size=128, epochs=20, linear_deviation=(3 * 512 * 7 * 7) ** -0.5)
DATASETS = {
    "webface": _short(10_572, 490_623, folder="faces_webface_112x112"),
    "emore": Preset(
        85_742,
        5_822_653,
        batch=512,
        steps=180_000,
        drops=(100_000, 160_000),
        val_targets=_EMORE_SETS,
        folder="faces_emore",
    ),
    "glint360k_8GPU": _glint(
        batch=512, steps=600_000, drops=(200_000, 400_000, 500_000, 550_000), val_targets=_GLINT_SETS
    ),
    "glint360k_16GPU": _glint(batch=1024, steps=400_000, drops=(200_000, 280_000, 360_000), val_targets=_EMORE_SETS),
    "ms1mv3": _arcface_torch(93_431, 5_179_510, folder="ms1m-retinaface-t1"),
    "webface4m": _arcface_torch(205_990, 4_235_242, loss="cosface"),
    "webface12m": _arcface_torch(617_970, 12_720_066, loss="cosface"),
    "webface42m": _arcface_torch(2_059_906, 42_474_557, loss="cosface", sample_ratio=0.2),
    **{f"{size}w": _short(size * 10_000, 0, val_targets=()) for size in (100, 1000, 2000, 3000, 10000)},
}

# A run keeps the defaults that it began with. In edition 1, Glint360K had arcface, no preset set the batch, and a
# fine-tune was not held.
DEFAULTS_EDITION = 2

HOLD = 3.0  # of a fine-tune

# `--dataset demo`, the default, draws its own faces and changes these defaults.
DEMO = {"network": "tiny", "batch_size": 32, "epochs": 6, "verify_start": 0, "log_every": 50}

# Each network's embedding size. `networks/backbones.py` builds the graphs, and `networks/modules/` the MODULES.
MODULES = tuple(VITS)
NETWORKS = {
    **dict.fromkeys(("r18", "r34", "r50", "r100", "r200", "mbf", "mbf_large"), 512),
    **dict.fromkeys(("ir_18", "ir_34", "ir_50", "ir_101", "ir_se_50", *MODULES), 512),
    "y1": 128,
    "y2": 256,
    "tiny": 64,
}
OTHER_EMBEDDING_SIZE = 512  # of timm's networks and the user's own

# What a family of networks changes of the defaults. Its OF_THE_OPTIMIZER hold only with its own optimiser.
FAMILIES: dict[str, dict[str, Any]] = {
    "mbf*": {"weight_decay": 1e-4},
    "ir_*": {"dropout": 0.4},
    "vit_*": {
        "optimizer": "adamw",
        "decay_norms": True,
        "loss": "cosface",
        "sample_ratio": 0.3,
        "drop_path": 0.05,
    },
    "timm:*": {"optimizer": "adamw"},
}
OF_THE_OPTIMIZER = ("weight_decay", "decay_norms")
OF_A_NEW_NETWORK = ("dropout", "drop_path")
# The rest of a ViT's published recipe. The batch is that of its run on webface42m; elsewhere it would be too large.
VIT_EPOCHS, VIT_WARMUP, VIT_BATCH = 40, 0.1, 24_576

# What each optimiser changes of the defaults. `training/optimizers.py` has their rules and rates.
OPTIMIZERS: dict[str, dict[str, Any]] = {"sgd": {}, "adamw": {"weight_decay": 0.1, "decay_norms": False}}

# The target logit is scale * (cos(m1 * theta + m2) - m3). AdaFace sets m2 and m3 for each image from its norm.
LOSSES = {
    "arcface": {"m1": 1.0, "m2": 0.5, "m3": 0.0},
    "cosface": {"m1": 1.0, "m2": 0.0, "m3": 0.4},
    "combined": {"m1": 1.0, "m2": 0.3, "m3": 0.2},
    "softmax": {"m1": 1.0, "m2": 0.0, "m3": 0.0},
    "adaface": {"m1": 1.0, "m2": 0.0, "m3": 0.0},
    "curricularface": {"m1": 1.0, "m2": 0.5, "m3": 0.0},
}


def setting(default: Any, text: str, **limits: Any) -> Any:
    """A default and its help text. The limits are `choices`, `least`, `above` and `most`.

    A switch may name its `opposite` flag. With `own`, the user's code may be named in place of a choice.
    """
    return field(default=default, metadata={"help": text, **limits})


def implied(default: Any, text: str, **limits: Any) -> Any:
    """A setting whose default a preset, the network, the optimiser or the loss may change."""
    return setting(default, text, implied=True, **limits)


def chance(default: float, text: str) -> Any:
    return setting(default, f"Chance of {text}.", least=0, most=1)


@dataclass(frozen=True)
class Settings:
    # Data
    dataset: str = setting("demo", "A preset, a .rec or .lst file, a folder with train.rec, or a folder per person.")
    data_dir: str | None = setting(None, "Folder of a preset's train.rec and of the .bin sets; else beside the data.")
    num_classes: int | None = setting(None, "Refuse labels from this number up. Sizes the random presets.", least=2)
    person_depth: int | None = setting(None, "How many folders down the people are, in a nested folder.", least=1)
    resize: bool = setting(False, "Scale images of another size. They must be aligned crops already.")
    max_bad_images: int = setting(100, "Unusable images to leave out before the run stops...", least=0)
    max_bad_share: float = setting(0.001, "...or this share of the dataset, if that is more.", least=0, most=1)
    balance: float = setting(0.0, "Favour people with few images: 0 not at all, 1 until all are even.", least=0, most=1)
    workers: int | None = setting(None, "Decoding threads for each rank; else up to 8, by the cores.", least=1)

    # Augmentation. AdaFace's recipe is 0.2 for each of crop, low resolution and photometric.
    mirror: float = chance(0.5, "mirroring an image")
    augment_crop: float = chance(0.0, "keeping a random rectangle and blacking out the rest")
    augment_low_resolution: float = chance(0.0, "scaling down, by up to 5x, and up again")
    augment_photometric: float = chance(0.0, "changing brightness, contrast and saturation")
    augment_jpeg: float = chance(0.0, "recompressing at a JPEG quality of 10 to 70")
    augment_cutout: float = chance(0.0, "greying out a random rectangle")
    augment: str | None = setting(None, "Your own augmentation, after those.", choices=(), own="module:callable")

    # Network
    network: str | None = setting(
        None,
        "The backbone; else r50, or the pretrained model's own.",
        choices=NETWORKS,
        own="timm:NAME|module:callable",
    )
    embedding_size: int | None = setting(None, "Length of an embedding; else the network's usual one.", least=2)
    dropout: float = implied(0.0, "Before a new network's embedding layer; else 0, or 0.4 for ir_*.", least=0, most=0.9)
    drop_path: float = implied(0.0, "In the last block of a new ViT (else 0.05) or timm network.", least=0, most=0.9)
    freeze: tuple[str, ...] = setting((), "Patterns such as 'stage1_*' for the names of weights to leave as they are.")
    freeze_bn: bool = implied(False, "Use BatchNorm's running statistics, and keep them; else only under --hold.")
    pretrained: str | None = setting(None, "A MODEL to fine-tune.")
    image_size: tuple[int, ...] | None = setting(
        None, "Height,width of a new module, or of a model that does not say.", least=1
    )
    input_mean: tuple[float, ...] | None = setting(None, "R[,G,B] taken from each pixel (0 to 255) for a model's file.")
    input_std: tuple[float, ...] | None = setting(None, "R[,G,B] that each pixel is then divided by.")
    bgr: bool | None = setting(None, "The colour order that a model's file takes.", opposite="rgb")
    pretrained_centres: str | None = setting(None, "Folder of InsightFace's RANK_centers.param files, to go on from.")
    start_step: int | None = setting(None, "The step that InsightFace's run had reached.", least=0)

    # Learning from a model
    hold: float = implied(
        0.0,
        f"How firmly a fine-tune keeps its starting model's embeddings; else {HOLD:g}. 0 lets go.",
        least=0,
        most=1e3,
    )
    teacher: str | None = setting(None, "A MODEL to learn from, besides the labels.")
    teacher_weight: float = setting(20.0, "Of the teacher's loss; the margin's has 1.", above=0, most=1e3)

    # Loss and Partial FC
    loss: str = implied(
        "arcface", "The margin; else arcface, or the preset's or the ViT's.", choices=LOSSES, own="module:callable"
    )
    scale: float | None = setting(None, "Scale s of the logits; else 64, or less in a small run.", above=0, most=128)
    m1: float = implied(1.0, "Margin that multiplies the angle; else the loss's.", above=0)
    m2: float = implied(0.0, "Margin added to the angle; else the loss's.", least=0, most=1.5)
    m3: float = implied(0.0, "Margin taken from the cosine; else the loss's.", least=0, most=1)
    adaface_m: float = setting(0.4, "AdaFace's margin.", least=0, most=1)
    adaface_h: float = setting(0.333, "AdaFace's sensitivity to the embedding's norm.", least=0)
    margin_ramp: int | None = setting(None, "Steps over which the margin grows from nothing; 0 for none.", least=0)
    sample_ratio: float = implied(1.0, "Share of the classes in each step; else 1, or 0.3 for a ViT.", above=0, most=1)
    sub_centres: int = setting(1, "Centres for each class, of which the nearest counts.", least=1, most=32)
    interclass_filter: float = setting(0.0, "Ignore other classes above this cosine; 0 for none.", least=0, most=1)
    centres: str = setting("auto", "Where class centres live on a GPU machine.", choices=("auto", "device", "host"))

    # Optimiser and schedule
    optimizer: str = implied(
        "sgd", "The update rule; else sgd, or adamw for a ViT or timm.", choices=OPTIMIZERS, own="module:Class"
    )
    batch_size: int = setting(64, "Images for each rank in each pass; a preset has its own.", least=1)
    accumulate: int = setting(1, "Passes whose gradients add up to one step; a preset has its own.", least=1)
    epochs: float | None = setting(
        None, "Length of the run in epochs; else the preset's or 20; for a ViT, 40.", above=0
    )
    max_update: int | None = setting(None, "Length of the run in steps, in place of epochs.", least=1)
    backbone_lr: float | None = setting(None, "Peak rate; else 0.1 adjusted to the batch, or AdamW's 0.001.", least=0)
    memory_bank_lr: float | None = setting(None, "Peak rate of the class centres; else the backbone's.", least=0)
    schedule: str | None = setting(None, "How the rate falls.", choices=("step", "linear", "cosine"))
    lr_steps: tuple[int, ...] | None = setting(None, "Steps after which the rate falls tenfold.", least=1)
    warmup: int | None = setting(None, "Steps over which the rate rises to its peak; 0 for none.", least=0)
    momentum: float = setting(0.9, "Of SGD.", least=0, most=0.999)
    betas: tuple[float, ...] = setting((0.9, 0.999), "The decay of AdamW's two moments.", least=0, most=0.999999)
    weight_decay: float = implied(
        5e-4, "On the backbone and sampled centres; else 5e-4, or AdamW's 0.1.", least=0, most=1
    )
    decay_norms: bool = implied(True, "Decay norms, biases and slopes too; else yes, but under AdamW only a ViT's.")
    ema: float = setting(
        0.0, "Verify and publish a moving average of the weights, with this decay.", least=0, most=0.999999
    )
    clip_norm: float | None = setting(None, "Largest norm of the backbone's gradient; 0 for no limit.", least=0)
    seed: int = setting(0, "Decides the weights, the order of the data, augmentation and sampling.", least=0)

    # Engine
    engine: str = setting("auto", "MXNet, unless only PyTorch can do the job.", choices=("auto", "mxnet", "torch"))
    device: str = setting("auto", "A GPU for each rank if there is one.", choices=("auto", "cpu", "gpu"))
    precision: str = setting("auto", "The fastest that the device has.", choices=("auto", "fp32", "fp16", "bf16"))
    loss_scale: float | None = setting(None, "First value of the dynamic loss scale; else 4096 in fp16.", least=1)
    compile: str = setting("auto", "torch.compile; auto when the run repays it.", choices=("auto", "on", "off"))
    cuda_graphs: bool = setting(False, "On PyTorch and a GPU, replay the backbone as CUDA graphs if a trial matches.")

    # Verification
    val_targets: tuple[str, ...] | None = setting(
        None, "The .bin sets, or none; else the preset's, or those found of holdout, lfw, cfp_fp and agedb_30."
    )
    best_target: str | None = setting(None, "The set that decides the best model; else the mean of all.")
    verify_every: int | None = setting(None, "Steps between verifications; else 2000, or less in a short run.", least=1)
    verify_start: int = setting(
        1, "No verification before this step. 0 also scores the starting model, as fine-tuning always does.", least=0
    )

    # The run folder
    models_root: str = implied("", "The run folder; else runs/DATASET-NETWORK-LOSS.")
    log_every: int = setting(20, "Steps between log lines, and the window of their medians.", least=1)
    save_every: int = setting(10_000, "Steps between checkpoints.", least=1)
    save_minutes: float = setting(25.0, "Minutes after which a checkpoint is due anyway.", above=0)
    keep_last: int = setting(2, "Newest checkpoints to keep.", least=1)
    keep_best: int = setting(1, "Best checkpoints to keep as well.", least=1)
    callbacks: tuple[str, ...] = setting((), "Your own callbacks, each as module:Class.")

    # Faults
    max_skipped: int = setting(5, "Non-finite steps in a row that stop the run.", least=1)
    stall_timeout: float = setting(900.0, "Seconds without progress after which the job ends.", above=0)

    # Not a setting: the values that the user gave, as flags or in the file.
    typed: dict[str, Any] = field(default_factory=dict, compare=False)
