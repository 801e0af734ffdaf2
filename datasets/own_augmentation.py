"""A user's augmentation, held to the same image for the same place in the run."""

import inspect
import logging
from collections.abc import Callable

import numpy as np

from facemill import randomness
from facemill.errors import FacemillError

log = logging.getLogger(__name__)
TRIALS = 24


def _takes_generator(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    positional = (each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))
    return sum(each.default is each.empty for each in positional) > 1


class OwnAugmentation:
    """`function(image, random)` draws from the generator that it is given, and runs in all the loader's threads.

    `function(image)` may draw from the global generators. They are seeded for it, so it runs one image at a time.
    """

    def __init__(self, function: Callable[..., object], name: str) -> None:
        self.function, self.name, self.takes_generator = function, name, _takes_generator(function)

    def _call(self, image: np.ndarray, random: np.random.Generator) -> object:
        if self.takes_generator:
            return self.function(image, random)
        with randomness.seeded(int(random.integers(2**32))):
            return self.function(image)

    def __call__(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        try:
            result = np.asarray(self._call(image.copy(), random))
        except Exception as error:
            raise FacemillError(f"the augmentation {self.name} failed: {error!r}") from error
        if (result.dtype, result.shape) != (image.dtype, image.shape):
            raise FacemillError(
                f"the augmentation {self.name} must return a uint8 RGB image of the shape {image.shape}, not "
                f"{result.dtype} of {result.shape}"
            )
        return result

    def check(self, image: np.ndarray) -> None:
        """Raise unless the same seed gives the same image, which an exact resume needs."""
        self(image, np.random.default_rng(0))  # it may import PyTorch, whose generator is seeded only from then on
        first, second = ([self(image, np.random.default_rng(seed)) for seed in range(TRIALS)] for _ in range(2))
        if not np.array_equal(first, second):
            source = "the generator that it is given" if self.takes_generator else "the global generators"
            raise FacemillError(
                f"the augmentation {self.name} gives other images for the same seed, so the run could not be repeated "
                f"or resumed exactly. It must keep no state, and draw only from {source}."
            )
        if (np.stack(first) == image).all():
            log.warning(
                "The augmentation %s changed none of %d trial images. If it is torchvision's, give it "
                "Image.fromarray(image): it passes over a NumPy array.",
                self.name,
                TRIALS,
            )
