"""One step of the sharded head, held against the dense form. `python head_check.py ENGINE` runs on any ranks."""

import sys

import numpy as np

from facemill import engines
from facemill.engines.arrays import Update
from facemill.settings import resolve
from facemill.training.assembly import build_head
from facemill.training.centres import WEIGHT, Centres
from facemill.training.extensions import load_extensions
from facemill.training.objective import Step
from facemill.training.sampling import sample
from facemill.training.state import State

CLASSES, SIZE, BATCH = 701, 16, 24  # no rank count up to 700 divides the classes
NEW_LOSSES = [
    {"loss": "arcface", "sub_centres": 3},
    {"loss": "curricularface"},
    {"loss": "cosface", "interclass_filter": 0.4},
    {"loss": "own_code:arcface"},
    {"loss": "curricularface", "sub_centres": 2, "interclass_filter": 0.6, "optimizer": "adamw"},
]


def _inputs(random, sub_centres):
    weights, first, second = random.normal(0, 0.01, (3, CLASSES, sub_centres * SIZE))
    labels = random.integers(CLASSES, size=BATCH)
    labels[:4] = [0, CLASSES - 1, 600, 600]
    embeddings = random.normal(size=(BATCH, SIZE))
    embeddings[4:8] += 300 * weights[labels[4:8], -SIZE:]  # near their centre
    embeddings[8:10] -= 500 * weights[labels[8:10], :SIZE]  # past pi once the margin is added
    return {WEIGHT: weights, "momentum": first, "first_moment": first, "second_moment": second**2}, labels, embeddings


def _moved(settings, held, rows, gradient):
    """By torch.optim, in float64."""
    import torch

    weight = torch.tensor(held[WEIGHT][rows], requires_grad=True)
    weight.grad, options = torch.tensor(gradient), {"lr": 0.1, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        optimizer, names = torch.optim.SGD([weight], momentum=0.9, **options), {"momentum": "momentum_buffer"}
    else:
        optimizer = torch.optim.AdamW([weight], **options)
        names = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
    state = optimizer.state[weight]
    state |= {theirs: torch.tensor(held[ours][rows]) for ours, theirs in names.items()} | {"step": torch.tensor(6.0)}
    optimizer.step()
    return {WEIGHT: weight.detach().numpy()} | {ours: state[theirs].numpy() for ours, theirs in names.items()}


def check(ops, home, world, flags, scale, ratio, tolerance, seed=0):
    from dense import dense

    settings, owned = resolve(flags), world.share(CLASSES)
    extensions, random = load_extensions(settings, {}, ["."]), np.random.default_rng(seed)
    held, labels, embeddings = _inputs(random, settings.sub_centres)
    ops.tile_elements, home.block_elements = 1, 600 * SIZE  # so that there are several tiles and blocks
    centres = Centres(owned, SIZE, ops, home=home, slots=extensions.optimizer.slots, per_class=settings.sub_centres)
    for kind in centres.kinds:
        centres.write(kind, owned.start, held[kind][owned.start : owned.stop].copy())
    before = {kind: centres.read(kind, owned.start, owned.stop) for kind in centres.kinds}
    head = build_head(settings, extensions, scale, centres, world)
    t = 0.3 if settings.loss == "curricularface" else 0
    if t:
        head.rule.restore(State([t]))

    positives = np.unique(labels[(labels >= owned.start) & (labels < owned.stop)]) - owned.start
    head.begin(Step(labels[None], rows=sample(len(owned), positives, ratio, random)))
    mine, images = np.concatenate([tile.rows for tile in head.tiles]), world.share(BATCH)
    assert len(mine) == int(len(owned) * ratio) and (len(head.tiles) > 2 or world.size > 1)
    gradient, figures = head.differentiate(ops.array(embeddings[images.start : images.stop]), 0)
    one = ops.zeros(1) + 1
    head.update(Update(0.1, settings.weight_decay, count=7 * one, divisor=one, skip=ops.zeros(1)))

    rows = np.concatenate(world.gather_data((mine + owned.start).tolist()))
    of_loss = (settings.loss, settings.sub_centres, settings.interclass_filter, t)
    expected, of_x, of_w = dense(embeddings, held[WEIGHT][rows], np.searchsorted(rows, labels), scale, *of_loss)
    after = {kind: centres.read(kind, owned.start, owned.stop) for kind in centres.kinds}
    moved = _moved(settings, held, mine + owned.start, of_w[np.searchsorted(rows, mine + owned.start)])
    pairs = {name: (ops.numpy(value), expected[name]) for name, value in figures.items()}
    pairs["gradient"] = ops.numpy(gradient), of_x[images.start : images.stop]
    pairs |= {kind: (after[kind][mine] - before[kind][mine], moved[kind] - before[kind][mine]) for kind in moved}
    for name, (actual, wanted) in pairs.items():
        assert np.linalg.norm(actual - wanted) <= tolerance * np.linalg.norm(wanted), (flags, ratio, name)
    assert all((np.delete(after[kind], mine, 0) == np.delete(before[kind], mine, 0)).all() for kind in after)


if __name__ == "__main__":
    engine = engines.start(sys.argv[1], "cpu")
    for seed, flags in enumerate([{"loss": "adaface"}, {"optimizer": "adamw"}, *NEW_LOSSES]):
        for ratio in (1, 0.5):
            check(engine.arrays, engine.arrays, engine.world, flags, 64, ratio, 1e-3, seed)
    print("checked")
    engine.world.close()
