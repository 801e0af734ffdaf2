"""`python -m facemill.engines.probe ENGINE DEVICE` runs a small network forward and back, for `facemill doctor`."""

import sys

import numpy as np

from facemill import engines
from facemill.engines.base import Execution
from facemill.networks import backbones

if __name__ == "__main__":
    engine = engines.start(sys.argv[1], sys.argv[2])
    backbone = engine.backbone(backbones.initialise(backbones.tiny(8), 0), Execution(batch_size=2))
    images = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
    backbone.backward(backbone.forward(engine.stage(images), 0), first=True, last=True)
    finite = np.isfinite(engine.world.gather(engine.arrays.numpy(backbone.square_norm()))).all()
    engine.world.close()
    sys.exit(0 if finite else "error: the gradient is not finite")
