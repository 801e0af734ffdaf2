"""The losses as a dense softmax, differentiated by autograd in float64."""

import math

import torch
from own_code import arcface
from torch.nn.functional import cross_entropy, normalize, one_hot

from facemill.default import LOSSES


def _target(cosines, norms, loss):
    if loss == "own_code:arcface":
        return arcface(cosines)
    m1, m2, m3 = LOSSES[loss].values()
    if loss == "adaface":
        z = (0.333 * (norms - norms.mean()) / (norms.std() + 1e-3)).clamp(-1, 1)
        m2, m3 = -0.4 * z, 0.4 * z + 0.4
    angle = m1 * cosines.acos() + m2
    return torch.where(angle > math.pi, -angle.cos() - 2, torch.where(angle < 0, 2 - angle.cos(), angle.cos())) - m3


def dense(embeddings, centres, labels, scale, loss, sub_centres=1, interclass_filter=0, t=0.0):
    """The figures, and the gradients of the embeddings and the centres. `t` is CurricularFace's, before this batch."""
    x, w = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (embeddings, centres))
    labels = torch.tensor(labels).long()
    cosines = (normalize(x) @ normalize(w.view(-1, x.shape[1])).T).view(len(x), -1, sub_centres).amax(2)
    own = cosines.gather(1, labels[:, None])
    target, negatives = _target(own, x.detach().norm(dim=1, keepdim=True), loss), cosines
    if loss == "curricularface":
        negatives = torch.where(cosines > target, cosines * (0.99 * t + 0.01 * own.mean().item() + cosines), cosines)
    if interclass_filter:
        negatives = torch.where(cosines > interclass_filter, 0, negatives)
    value = cross_entropy(scale * torch.where(one_hot(labels, len(w)).bool(), target, negatives), labels)
    value.backward()
    figures = {
        "loss": value.item(),
        "loss_without_margin": cross_entropy(scale * cosines, labels).item(),
        "accuracy": (cosines.argmax(1) == labels).double().mean().item(),
        "spread": normalize(x).var(0, correction=0).sum().item(),
    }
    return figures, x.grad.numpy(), w.grad.numpy()
