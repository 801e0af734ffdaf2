"""The shapes of the published Vision Transformers. `modules/vit.py` builds them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VitShape:
    width: int
    depth: int
    patch: int = 9
    heads: int = 8
    widening: int = 4  # inside a block's perceptron
    masked: bool = True  # it has a mask token, and trains on a part of each image
    recompute: bool = False  # the backward pass runs each block again, so that training keeps only their inputs


OF_ARCFACE_TORCH = {
    "vit_t": VitShape(256, 12),
    "vit_s": VitShape(512, 12),
    "vit_b": VitShape(512, 24, recompute=True),
    "vit_l": VitShape(768, 24, recompute=True),
    "vit_h": VitShape(1024, 48, recompute=True),
}
VITS = OF_ARCFACE_TORCH | {
    "vit_cvlface_s": VitShape(512, 12, patch=8, widening=5),
    "vit_cvlface_b": VitShape(512, 24, patch=8, heads=16, widening=3, masked=False, recompute=True),
}
