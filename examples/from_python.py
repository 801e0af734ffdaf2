"""python examples/from_python.py [DATASET [EPOCHS]], plain or under mpirun: compare two margins, and use the better."""

import sys

import torch

import facemill

dataset = sys.argv[1] if sys.argv[1:] else None  # None is the demo's drawn faces
epochs = float(sys.argv[2]) if sys.argv[2:] else 2
margins = {"mild": lambda cosines: cosines - 0.2, "strong": lambda cosines: cosines - 0.4}
results = [
    facemill.train(dataset, network="tiny", loss=margin, epochs=epochs, models_root=f"runs/{name}")
    for name, margin in margins.items()
]
best = max(results, key=lambda result: result.scores["holdout"])
module = best.model.torch()
print(best.folder.name, best.scores, module(255 * torch.rand(2, 3, 112, 112)).shape)
