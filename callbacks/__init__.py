"""What happens between steps. `train.py` lists the callbacks in order; subclass `Callback` for your own."""

from facemill.training.run import Callback, Run

__all__ = ["Callback", "Run"]
