"""What a cosine says, for this model on this dataset: how much likelier it is for one person than for two.

Nothing here is tuned to a model. Strangers' cosines are measured between people. One person's are fitted apart for
each grade of embedding length, which in most models falls with a face's quality. So a hard face may have a low cosine.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from facemill.cleaning.faces import Faces
from facemill.evaluation.embedding import unit

GRADES, FACES_IN_A_GRADE = 8, 150  # at most, and at least
SAMPLED_FACES, SAMPLED_PEOPLE = 4000, 1000
HEAVY_TAIL = 1.1  # far out, strangers' cosines are those of a normal distribution that is so much wider
LEAST_COMPANY = 0.3  # of other faces, by weight, for a centre to say anything


@dataclass(frozen=True)
class Strangers:
    mean: float
    deviation: float

    @classmethod
    def measure(cls, faces: Faces, sums: np.ndarray) -> "Strangers":
        """Between faces and other people's centres, by a quantile that wrong labels cannot reach."""
        random, present = np.random.default_rng(0), np.unique(faces.labels)
        chosen, people = random.permutation(len(faces))[:SAMPLED_FACES], random.permutation(present)[:SAMPLED_PEOPLE]
        cosines = faces.vectors(chosen) @ unit(sums[people]).T
        cosines = cosines[faces.labels[chosen, None] != people]
        tail = np.clip(1 - 1 / len(present), 0.84, 0.99)
        middle, high = np.quantile(cosines, [0.5, tail])
        return cls(float(middle), max(1e-3, float((high - middle) / ndtri(tail))) * HEAVY_TAIL)

    def level(self, chance: float) -> float:
        """The cosine that a stranger exceeds with that chance."""
        return self.mean - self.deviation * float(ndtri(chance))


@dataclass(frozen=True)
class Evidence:
    strangers: Strangers
    grades: np.ndarray  # each face's
    means: np.ndarray  # for each grade: of a face's cosine to its person's true centre
    deviations: np.ndarray

    @classmethod
    def first_guess(cls, faces: Faces, strangers: Strangers, own: np.ndarray, company: np.ndarray) -> "Evidence":
        lengths, count = faces.prints["length"][faces.images], min(GRADES, max(1, len(faces) // FACES_IN_A_GRADE))
        grades = np.searchsorted(np.quantile(lengths, np.arange(1, count) / count), lengths)
        guess = cls(strangers, grades, np.full(count, 0.7), np.full(count, 0.15))
        return guess.fitted(own, company, own > strangers.level(0.05))

    def closeness(self, company: np.ndarray) -> np.ndarray:
        """The cosine between the true centre and the sum of so many faces."""
        agreement = np.clip(self.means.mean() ** 2, 0.01, 0.99)
        return np.sqrt(company * agreement / (1 - agreement + company * agreement))

    def fitted(self, own: np.ndarray, company: np.ndarray, weights: np.ndarray) -> "Evidence":
        """To the faces' cosines to their `company` of other faces. Each counts by the chance of its label."""
        weights = weights * (company > LEAST_COMPANY)
        if weights.sum() < 2:
            return self
        closeness = self.closeness(company.clip(LEAST_COMPANY))

        def by_grade(values: np.ndarray) -> np.ndarray:
            overall = np.average(values, weights=weights)  # counts as one face in each grade
            sums, counts = (np.bincount(self.grades, each, len(self.means)) for each in (weights * values, weights))
            return (sums + overall) / (counts + 1)

        means = by_grade(own / closeness)
        return replace(self, means=means, deviations=np.sqrt(by_grade((own - means[self.grades] * closeness) ** 2)))

    def log_ratio(self, chosen: np.ndarray | slice, cosines: np.ndarray, company: np.ndarray) -> np.ndarray:
        """For the `chosen` faces, each with a cosine to the sum of a `company` of faces."""
        grades, strangers = self.grades[chosen], self.strangers
        mean = self.means[grades] * self.closeness(company.clip(LEAST_COMPANY))
        deviation = np.maximum(self.deviations[grades], strangers.deviation)
        cosines = np.maximum(cosines, strangers.mean)  # a lower one says no more
        of_same, of_strangers = (cosines - mean) / deviation, (cosines - strangers.mean) / strangers.deviation
        ratio = (of_strangers**2 - of_same**2) / 2 + np.log(strangers.deviation / deviation)
        return np.where(company > LEAST_COMPANY, ratio, 0)
