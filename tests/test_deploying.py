"""The threshold to deploy, against a naive implementation and in simulations whose truth is known."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from facemill import FacemillError
from facemill.evaluation import identification, pairings
from facemill.evaluation.deploying import Difference, Protocol, least_far
from facemill.evaluation.embedding import unit
from facemill.evaluation.intervals import Tally
from facemill.evaluation.pairings import AllPairs, ListedPairs


def naive_errors(scored, threshold):
    accepts = [cosine > threshold for cosine, same in scored if not same]
    rejects = [cosine <= threshold for cosine, same in scored if same]
    return [(sum(wrong), len(wrong)) for wrong in (accepts, rejects)]


def counts(errors):
    return [(errors[kind]["count"], errors[kind]["pairs"]) for kind in ("false_accepts", "false_rejects")]


@given(st.integers(0, 999), st.sampled_from([0.3, 0.1, 0.02, 1e-4]), st.sampled_from([5, 16, 2048]), st.booleans())
def test_figures_equal_a_naive_implementation_with_ties(seed, far, tile, listed):
    random = np.random.default_rng(seed)
    people = random.permutation(np.repeat(np.arange(14), [9, *random.integers(1, 6, 13)]))
    vectors = (random.integers(-2, 3, (14, 4))[people] + random.integers(-1, 2, (len(people), 4))).astype("f") / 8
    pairs = np.array(list(combinations(range(len(people)), 2)))
    pairs = pairs[random.random(len(pairs)) < (0.5 if listed else 1)]
    same = people[pairs[:, 0]] == people[pairs[:, 1]]
    groups = {"odd": people % 2 == 1, "some images": random.random(len(people)) < 0.5}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairings, "TILE", tile)
        protocol = Protocol(ListedPairs(people, pairs, same) if listed else AllPairs(people), far, groups)
        point = protocol.measure(vectors)
    found, scored = point.figures(), [(vectors[a] @ vectors[b], people[a] == people[b]) for a, b in pairs]
    impostors, matches = (np.array([cosine for cosine, same in scored if same == kind]) for kind in (False, True))
    for rate, at in {found["far"]: found, **found["other_rates"]}.items():
        threshold = min(t for t in set(impostors) if np.mean(impostors > t) <= float(rate))
        assert (at["threshold_cosine"], at["tar"]) == (threshold, np.mean(matches > threshold))
    assert counts(found) == naive_errors(scored, point.threshold)
    for name, among in groups.items():
        inside = [each for each, pair in zip(scored, pairs, strict=True) if among[pair].all()]
        assert counts(found["groups"][name]) == naive_errors(inside, point.threshold)
    assert point.worst_rejects.cosines.tolist() == sorted(matches[matches <= point.threshold])[:12]


@pytest.mark.parametrize(
    ("people", "images", "least"), [(40, 14, 4e-5), (20, 14, 2e-4), (5, 500, 3e-3), (20, 2, 4e-3), (2, 1, 0.5)]
)
def test_the_rate_that_a_set_supports(people, images, least):
    pairing = AllPairs(np.repeat(np.arange(people), images))
    assert least_far(pairing) == least and Protocol(pairing).far == max(least, 1e-4)
    assert bool(Protocol(pairing).shortfall) == (least > 1e-4)


def test_a_rate_that_would_not_fit_in_memory_is_refused_at_once():
    with pytest.raises(FacemillError, match="Give a lower --far"):
        Protocol(AllPairs(np.arange(50_000) // 10), 0.1)


def test_with_one_pair_for_each_person_the_interval_is_the_binomial_one():
    people = np.arange(3000)
    for hits in (0, 30, 1500):
        expected = binomtest(hits, 3000).proportion_ci()
        assert Tally.of(people, people, people < hits, 3000).interval() == pytest.approx(expected, abs=3e-5)


class Population:
    """People differ in how hard they are, so their pairs are far from independent."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def draw(self, people, images, noises=(1,)):
        """Who each image is, and for each of some models, its embeddings."""
        owners, random = np.repeat(np.arange(people), images), self.random
        centres, hardness = random.normal(size=(people, 24)), random.uniform(0.3, 1.1, (people, 1))
        noisy = (centres[owners] + noise * hardness[owners] * random.normal(size=(len(owners), 24)) for noise in noises)
        return owners, *(unit(each).astype(np.float32) for each in noisy)


def test_intervals_cover_the_truth():
    population, trials = Population(0), 300
    _, vectors = population.draw(200_000, 2)
    matches, impostors = ((vectors[:-2:2] * vectors[start::2][:199_999]).sum(1) for start in (1, 2))
    covered = np.zeros(3)
    for _ in range(trials):
        people, vectors = population.draw(60, 8)
        point = Protocol(AllPairs(people), 0.01).measure(vectors)
        rejects, far, frr = (
            point.errors.false_rejects,
            np.mean(impostors > point.threshold),
            np.mean(matches <= point.threshold),
        )
        as_if_independent = binomtest(rejects.hits, rejects.total).proportion_ci()
        intervals = [(point.errors.false_accepts.interval(), far), (rejects.interval(), frr), (as_if_independent, frr)]
        covered += [lowest <= truth <= highest for (lowest, highest), truth in intervals]
    assert min(covered[:2]) / trials > 0.92 and covered[1] / trials < 0.99 and covered[2] / trials < 0.7


def test_the_paired_test_finds_a_difference_only_where_there_is_one(monkeypatch):
    monkeypatch.setattr("facemill.evaluation.deploying.RESAMPLINGS", 200)
    population, verdicts = Population(0), []
    for _ in range(80):
        people, *models = population.draw(60, 6, noises=(1, 1, 1.25))
        first, *others = map(Protocol(AllPairs(people), 0.01).measure, models)
        verdicts.append([Difference.between(other, first).verdict for other in others])
    equal, noisier = zip(*verdicts, strict=True)
    assert equal.count("undecided") >= 70 and noisier.count("worse") >= 70


@given(seed=st.integers(0, 999))
def test_a_search_with_several_entries_for_each_person(seed):
    random = np.random.default_rng(seed)
    gallery, distractors, probes = (random.integers(-2, 3, (n, 3)).astype(np.float32) / 4 for n in (20, 14, 30))
    owners, people = random.permutation(np.arange(20) % 6), random.integers(6, size=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identification, "BLOCK", 7)
        search = identification.Search(probes, people, gallery, owners, candidates=10)
        search.add(distractors)
    scores, is_mate = probes @ np.vstack([gallery, distractors]).T, people[:, None] == np.r_[owners, [-1] * 14]
    assert search.ranks.tolist() == [
        1 + sum(row[~own] >= row[own].max()) for row, own in zip(scores, is_mate, strict=True)
    ]
    assert (search.best_scores == -np.sort(-scores)[:, :10]).all()
    assert (np.take_along_axis(scores, search.best_entries, 1) == search.best_scores).all()
    assert all(len(set(row)) == 10 for row in search.best_entries.tolist())
