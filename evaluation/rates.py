"""False accept rates, and the threshold that an export carries."""

import json
from dataclasses import dataclass

FAR = 1e-4  # to deploy at
FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def far_name(far: float) -> str:
    digits, _, exponent = f"{far:.2e}".partition("e")
    return f"{float(digits):g}e{int(exponent)}"


def allowed(far: float, impostors: int) -> int:
    """How many of so many impostors may be accepted at a false accept rate."""
    return int(far * impostors + 1e-9)


@dataclass(frozen=True)
class Threshold:
    """Two faces are one person's if their cosine is above `cosine`."""

    cosine: float
    far: float  # the share of non-matching pairs that it accepted, at most
    tar: float  # the share of matching pairs that it accepted
    measured_on: str

    @classmethod
    def parse(cls, text: str) -> "Threshold":
        """From the metadata of an export. Raises ValueError."""
        try:
            stored = json.loads(text)
            cosine, far, tar = (float(stored[key]) for key in ("threshold_cosine", "far", "tar"))
            found = cls(cosine, far, tar, str(stored["set"]))
        except (LookupError, TypeError, RecursionError, OverflowError) as error:
            raise ValueError(repr(error)) from None
        if not (abs(found.cosine) < 1.001 and 0 < found.far < 1):
            raise ValueError("its numbers are out of range")
        return found
