"""Users' own code: a network, margin, optimiser or augmentation, named in the settings or given as an object.

Only what the user names in this command is imported. Nothing in a checkpoint or a model file is.
"""

import functools
import inspect
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from facemill.datasets.own_augmentation import OwnAugmentation
from facemill.default import Settings
from facemill.engines.arrays import Arrays, Math, Update
from facemill.engines.base import Engine
from facemill.errors import FacemillError
from facemill.imports import import_object
from facemill.networks.saving import Building
from facemill.settings import is_own
from facemill.training.optimizers import BUILT_IN, Optimizer
from facemill.training.own_margin import CELLS, tabulate

EXTENSIBLE = ("network", "loss", "optimizer", "augment")  # the settings that may name the user's code


def _definition(given: object) -> Callable[..., object]:
    """The function or class behind an object."""
    while isinstance(given, functools.partial):
        given = given.func
    return given if inspect.isclass(given) or inspect.isroutine(given) else type(given)


def name_of(given: object) -> str:
    """An object as module:name, for the settings and the log."""
    return f"{_definition(given).__module__}:{_definition(given).__qualname__}"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(re.sub(r'0x[0-9a-f]+|cuda:[0-9]+', '', text).encode()):08x}"


def _marks(own: Mapping[str, object]) -> dict[str, str]:
    """Of a function's or class's own text where Python has it, and of an object's repr. What they call is left out."""
    found = {}
    for kind in sorted(own.keys() - {"loss"}):  # a margin is known by its values
        with suppress(OSError, TypeError):
            found[f"the code of --{kind}"] = _checksum(inspect.getsource(_definition(own[kind])))
        if own[kind] is not _definition(own[kind]):
            found[f"the object of --{kind}"] = _checksum(repr(own[kind]))
    return found


@dataclass(frozen=True)
class Extensions:
    """The optimiser, and what else the user has brought."""

    optimizer: Optimizer
    network: object = None  # a PyTorch module, or a function that returns one
    margin: np.ndarray | None = None  # its table
    augmentation: OwnAugmentation | None = None
    callbacks: Sequence[object] = ()
    marks: dict[str, str] = field(default_factory=dict)  # they change when the user's code does

    def building(self, engine: Engine) -> Building:
        return Building(self.network, "cpu" if engine.gpu is None else f"cuda:{engine.gpu}")


def _optimizer(found: object, settings: Settings) -> Optimizer:
    name = settings.optimizer
    if not (inspect.isclass(found) and issubclass(found, Optimizer)):
        raise FacemillError(
            f"the optimiser {name} is not a subclass of facemill.Optimizer. One of torch.optim cannot serve, since the "
            "class centres are sharded and sampled; docs/extending.md shows how to write its rule."
        )
    slots = found.slots
    if isinstance(slots, str) or not all(str(slot).isidentifier() for slot in slots) or len(set(slots)) < len(slots):
        raise FacemillError(f"the slots of the optimiser {name} must be a tuple of distinct names, not {slots!r}")
    return found(settings)


def check_rule(optimizer: Optimizer, arrays: Arrays) -> None:
    """Try a user's rule on an engine's arrays, so that it cannot fail, or do nothing, once weights are moving."""
    name, before = optimizer.settings.optimizer, np.linspace(0.5, 1, 6, dtype=np.float32)
    weight, one = arrays.array(before.copy()), arrays.zeros(1) + 1
    slots = {slot: arrays.zeros(len(before)) for slot in optimizer.slots}
    try:
        for count in (1, 2):
            update = Update(rate=0.1, decay=0.0, count=one * count, divisor=one, skip=arrays.zeros(1))
            optimizer.apply(arrays, weight, arrays.array(before + count), slots, update)
        after = {"the weights": arrays.numpy(weight) - before}
        after |= {f"its slot {slot}": arrays.numpy(values) for slot, values in slots.items()}
    except Exception as error:
        raise FacemillError(
            f"the rule of the optimiser {name} fails: {error!r}. It may use arithmetic operators; "
            f"update.rate, update.decay and update.count; and of math, {', '.join(Math.__annotations__)}."
        ) from error
    if still := [what for what, change in after.items() if not change.any()]:
        raise FacemillError(f"the optimiser {name} does not change {still[0]}. Its rule must work in place, as with -=")


def load_extensions(settings: Settings, objects: Mapping[str, object], folders: Sequence[str]) -> Extensions:
    """`objects` has what a caller in Python gave in place of names."""
    named = {kind: getattr(settings, kind) for kind in EXTENSIBLE if kind not in objects}
    own = {kind: import_object(name, kind, folders) for kind, name in named.items() if is_own(name)} | dict(objects)
    margin, augment = own.get("loss"), own.get("augment")
    for kind, found in (("loss", margin), ("augment", augment)):
        if kind in own and not callable(found):
            raise FacemillError(f"--{kind} {getattr(settings, kind)} is a {type(found).__name__}, not a function")
    table, marks = tabulate(margin, settings.loss) if callable(margin) else None, _marks(own)
    if table is not None:
        marks["the margin at 30, 60 and 90 degrees"] = ", ".join(f"{table[CELLS * n // 6]:.4f}" for n in (1, 2, 3))
    return Extensions(
        optimizer=_optimizer(own.get("optimizer") or BUILT_IN[settings.optimizer], settings),
        network=own.get("network"),
        margin=table,
        marks=marks,
        augmentation=OwnAugmentation(augment, str(settings.augment)) if callable(augment) else None,
        callbacks=[import_object(spec, "callback", folders) for spec in settings.callbacks],
    )
