"""facemill train --loss examples/my_margin.py:linear_arc"""

import numpy as np


def linear_arc(cosines: np.ndarray) -> np.ndarray:
    """Li-ArcFace (Li et al., 2019): the target's logit falls in a straight line with its angle."""
    return 1 - 2 * (np.arccos(cosines) + 0.4) / np.pi
