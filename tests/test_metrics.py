"""Every figure against a naive implementation, on scores with many ties."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from facemill.evaluation import identification, metrics, templates
from facemill.evaluation.embedding import unit


@st.composite
def scored_pairs(draw):
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    same = random.random(draw(st.integers(12, 260))) < 0.4
    same[:2] = True, False
    if draw(st.booleans()):
        same.sort()
    distance = (2 - draw(st.floats(0, 1.5)) * same + random.normal(0, 0.4, len(same))).clip(0, 3.9)
    return np.round(distance, draw(st.integers(0, 3))), same


@given(scored_pairs(), st.sampled_from([2, 3, 10]))
def test_accuracy(scored, folds):
    distance, same = scored
    expected = []
    for train, test in KFold(folds).split(same):
        best = max(np.arange(0, 4, 0.01), key=lambda t: np.mean((distance[train] < t) == same[train]))
        expected.append(np.mean((distance[test] < best) == same[test]))
    assert metrics.fold_accuracies(distance, same, folds) == pytest.approx(expected)
    rights = [np.sum((distance < threshold) == same) for threshold in np.arange(0, 4, 0.01)]
    assert rights[round(metrics.most_accurate_threshold(distance, same) * 100)] == max(rights)


@given(scored_pairs(), st.sampled_from([0.1, 0.01]))
def test_tar_at_far(scored, far):
    distance, same = scored
    accepted, found = [], metrics.tar_at_far(distance, same, far)
    for train, test in KFold(10).split(same):
        impostors = distance[train][~same[train]]
        if len(impostors) < round(1 / far):
            assert found is None
            return
        threshold = max(t for t in distance[train] if np.mean(impostors < t) <= far)
        accepted += list(distance[test] < threshold)
    assert (found["tar"], found["far"]) == pytest.approx([np.mean(np.array(accepted)[kind]) for kind in (same, ~same)])
    assert np.mean(distance[~same] < found["threshold_distance"]) <= far


@given(scored_pairs())
def test_auc_and_eer(scored):
    distance, same = scored
    curve = metrics.roc(distance, same)
    assert curve.auc == pytest.approx(
        np.mean([(a < b) + (a == b) / 2 for a in distance[same] for b in distance[~same]])
    )
    errors = [(np.mean(distance[~same] < t), np.mean(distance[same] >= t)) for t in [*sorted(set(distance)), 9]]
    after = next(index for index, (far, frr) in enumerate(errors) if far >= frr)
    (far0, frr0), (far1, frr1) = errors[after - 1 : after + 1]
    assert curve.eer == pytest.approx(far0 + (far1 - far0) * (frr0 - far0) / (frr0 - far0 + far1 - frr1))


@given(seed=st.integers(0, 999))
def test_template_scores_and_rates(seed):
    random = np.random.default_rng(seed)
    sums, pairs = random.normal(size=(30, 4)).astype(np.float32), random.integers(30, size=(400, 2), dtype=np.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(templates, "SCORE_ELEMENTS", 200)
        scores = templates.score_pairs(sums, pairs)
    assert scores == pytest.approx([unit(sums[a]) @ unit(sums[b]) for a, b in pairs], abs=1e-6)
    scores, same = scores.round(1), random.random(400) < 0.3
    rates = templates.true_accept_rates(scores, same)
    assert list(rates) == ["1e-2", "1e-1"]
    for far, rate in rates.items():
        allowed = [t for t in [*scores, 9] if np.mean(scores[~same] >= t) <= float(far)]
        assert rate["tar"] == max(np.mean(scores[same] >= t) for t in allowed)


@given(seed=st.integers(0, 999))
def test_identification(seed):
    random = np.random.default_rng(seed)
    gallery, distractors, probes = (random.integers(-2, 3, (n, 3)).astype(np.float32) / 4 for n in (9, 14, 60))
    mates = np.where(np.arange(60) % 2, random.integers(9, size=60), -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identification, "BLOCK", 7)
        search = identification.Search(probes, mates, gallery, np.arange(9))
        search.add(distractors)
    figures, scores = search.figures(), probes @ np.vstack([gallery, distractors]).T
    mated = [(row[mate], sum(row >= row[mate])) for row, mate in zip(scores, mates, strict=True) if mate >= 0]
    assert figures["rank"] == {str(k): np.mean([rank <= k for _, rank in mated]) for k in (1, 5, 10, 20)}
    allowed = [t for t in [*scores.ravel(), 9] if np.mean(scores[mates < 0].max(1) >= t) <= 0.1]
    assert figures["tpir_at_fpir"]["1e-1"]["tpir"] == np.mean([r == 1 and s >= min(allowed) for s, r in mated])


def test_very_long_embeddings_keep_their_direction():
    np.testing.assert_allclose(unit(np.float32([[3e25, 4e25]])), [[0.6, 0.8]], rtol=1e-6)
