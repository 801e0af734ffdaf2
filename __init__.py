"""Facemill trains, verifies and exports face-recognition models."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from facemill.errors import FacemillError

if TYPE_CHECKING:
    from facemill.evaluation.faces import load
    from facemill.train import train
    from facemill.training.optimizers import Optimizer
    from facemill.training.run import Callback

__all__ = ["Callback", "FacemillError", "Optimizer", "load", "train"]
_HOMES = {"load": "evaluation.faces", "train": "train", "Optimizer": "training.optimizers", "Callback": "training.run"}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """On demand, so that a command pays only for what it uses."""
        if name not in _HOMES:
            raise AttributeError(f"module 'facemill' has no attribute {name!r}")
        return getattr(importlib.import_module(f"facemill.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing train.py would put that module in the place of its function."""
        if not (name == "train" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
