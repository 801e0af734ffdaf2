"""facemill train --augment examples/my_augmentation.py:mask"""

import numpy as np


def mask(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Cover the mouth and nose of one face in five. `image` is uint8 RGB, and a copy that may be changed."""
    if random.random() < 0.2:
        image[random.integers(60, 75) :, 20:-20] = random.integers(256, size=3)
    return image
