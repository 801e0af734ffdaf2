"""The optimisers. Each is one rule, which serves the backbone and the class centres on both engines."""

import math as scalar
from typing import ClassVar

from facemill.default import Settings
from facemill.engines.arrays import Array, Arrays, Math, Update

Slots = dict[str, Array]


class Optimizer:
    """Subclass it, name the `slots` and write the `rule`."""

    slots: ClassVar[tuple[str, ...]] = ()  # arrays of the weights' shape that start at zero, and are saved
    rate: ClassVar[float] = 0.1  # the peak learning rate, unless one is given

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __init_subclass__(cls) -> None:
        if "rule" in vars(cls) and "kernel" not in vars(cls):  # an inherited kernel would run the other rule
            cls.kernel = Optimizer.kernel  # type: ignore[method-assign]

    def rule(self, math: Math, weight: Array, gradient: Array, slots: Slots, update: Update) -> None:
        """Change `weight` in place and the slots, element by element. The gradient may be overwritten."""
        raise NotImplementedError(f"{type(self).__name__} has no method rule")

    def kernel(self, arrays: Arrays, weight: Array, gradient: Array, slots: Slots, update: Update) -> bool:
        """Run the engine's fused form of the rule, if it has one."""
        return False

    def apply(self, arrays: Arrays, weight: Array, gradient: Array, slots: Slots, update: Update) -> None:
        if self.kernel(arrays, weight, gradient, slots, update) or arrays.known(update.skip):
            return
        if arrays.known(update.divisor - 1) is not False:
            gradient /= update.divisor
        with arrays.undone_if(update.skip, [weight, *slots.values()]):
            given = dict(slots)
            self.rule(arrays.math, weight, gradient, given, update)
            for name, slot in slots.items():
                if given[name] is not slot:
                    slot[:] = given[name]


class SGD(Optimizer):
    """With PyTorch's momentum rule, in which the rate stays out of the buffer."""

    slots = ("momentum",)

    def rule(self, math: Math, weight: Array, gradient: Array, slots: Slots, update: Update) -> None:
        velocity = slots["momentum"]
        gradient += update.decay * weight
        velocity *= self.settings.momentum
        velocity += gradient
        weight -= update.rate * velocity

    def kernel(self, arrays: Arrays, weight: Array, gradient: Array, slots: Slots, update: Update) -> bool:
        return arrays.sgd(weight, gradient, slots["momentum"], update, self.settings.momentum)


class AdamW(Optimizer):
    """Loshchilov and Hutter, 2019."""

    slots = ("first_moment", "second_moment")
    rate = 1e-3
    EPS = 1e-8

    def rule(self, math: Math, weight: Array, gradient: Array, slots: Slots, update: Update) -> None:
        first, second = slots["first_moment"], slots["second_moment"]
        beta1, beta2 = self.settings.betas
        first *= beta1
        first += (1 - beta1) * gradient
        gradient *= gradient
        second *= beta2
        second += (1 - beta2) * gradient
        # 1 - beta^count, which stays exact in float32 for a beta near 1
        correction1, correction2 = (-math.expm1(update.count * scalar.log(max(b, 1e-30))) for b in (beta1, beta2))
        weight *= 1 - update.rate * update.decay
        weight -= first * (update.rate / correction1) / (math.sqrt(second / correction2) + self.EPS)

    def kernel(self, arrays: Arrays, weight: Array, gradient: Array, slots: Slots, update: Update) -> bool:
        moments = [slots[name] for name in AdamW.slots]
        return arrays.adamw(weight, gradient, moments, update, self.settings.betas, self.EPS)


BUILT_IN: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW}
