"""facemill train --optimizer examples/my_optimizer.py:Lion --weight-decay 0.1"""

import facemill


class Lion(facemill.Optimizer):
    """Chen et al., 2023."""

    slots = ("momentum",)
    rate = 3e-4

    def rule(self, math, weight, gradient, slots, update):
        momentum = slots["momentum"]
        weight -= update.rate * (math.sign(0.9 * momentum + 0.1 * gradient) + update.decay * weight)
        momentum += 0.01 * (gradient - momentum)
