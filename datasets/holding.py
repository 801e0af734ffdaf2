"""A pack's holdout: kept as it is from earlier packs, and drawn or grown from people whom no model has seen."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facemill.datasets.cropping import Crop, Cropping
from facemill.datasets.earlier import Holdout, Recognised
from facemill.datasets.holdout import HELD_IMAGES, HELD_OUT, HOLDOUT, ImagePair, choose_pairs, join_folds
from facemill.datasets.names import Listed, write_people
from facemill.datasets.origins import read_origins, write_origins
from facemill.datasets.pairs import FOLDS, Origin, write_pairs
from facemill.datasets.people import Person, Picture, checksum, unused_name
from facemill.errors import FacemillError, some

HOLDOUT_PAIRS = 6000
HOLDOUT_IMAGES = 200  # of one person, at most


@dataclass
class Held:
    """What is out of training."""

    people: set[Person] = field(default_factory=set)  # of the sources
    checksums: set[str] = field(default_factory=set)  # of the holdout's pictures
    pictures: set[Picture] = field(default_factory=set)  # of the sources, that were found in a kept holdout
    size: int = 0  # people in the holdout, whether or not the sources still have them
    pairs: int = 0
    remarks: list[str] = field(default_factory=list)


def _keep(holdouts: Sequence[Holdout], known: Recognised, trust_names: bool, cropping: Cropping) -> Held:
    held = Held(pictures=known.in_holdout)
    for holdout in holdouts:
        found, by_number = known.held_out(holdout, trust_names)
        held.people |= found
        held.checksums.update(*holdout.pictures)
        held.remarks.append(
            f"Kept the holdout of {holdout.folder}: {holdout.size:,} people, of whom the sources have {len(found):,}"
        )
        if by_number:
            held.remarks.append(
                "Known by their labels alone, which must mean the same people as before: "
                f"{some(sorted(person.name for person in by_number))}"
            )
    for person in sorted(held.people, key=lambda person: (person.source, person.name)):
        for picture in person.pictures():
            if picture not in held.pictures:
                cropping.leave_out(picture, "its person is in the holdout, which stays as it is")
    return held


def _choose(
    people: Sequence[Person], count: int, trained: set[Person], held: Held, random: np.random.Generator
) -> list[Person]:
    """`count` more people to hold out. Those of an earlier training set come last, and only into a first holdout."""
    eligible = [person for person in people if person.count > 1 and not person.has_namesake]
    new = [person for person in eligible if person not in trained]
    if held.size and count > len(new):
        raise FacemillError(
            f"the holdout has {held.size} people and cannot grow by {count}: it takes only new people with two or more "
            f"images, and there are {len(new)}. The others may have been trained on. Pass --holdout "
            f"{held.size + len(new)} or less."
        )
    if count > min(len(eligible), len(people) - 2):
        raise FacemillError(
            f"cannot hold out {count} of {len(people)} people: {len(eligible)} have two or more images and a name of "
            "their own, and at least two must remain for training"
        )
    if count <= len(new):
        chosen = {new[place] for place in random.choice(len(new), count, replace=False)}
    else:
        old = [person for person in eligible if person in trained]
        chosen = {*new, *(old[place] for place in random.choice(len(old), count - len(new), replace=False))}
        held.remarks.append(
            f"{count - len(new):,} of the held-out people were in an earlier training set, so the holdout cannot judge "
            "a model that was trained on that"
        )
    return [person for person in people if person in chosen]


def _distinct_crops(people: Sequence[Person], cropping: Cropping, held: Held) -> dict[Person, list[Crop]]:
    groups: dict[Person, list[Crop]] = {}
    first_seen: dict[bytes, str] = {}
    for crop in cropping.crops(people, "holding out"):
        if crop.data in first_seen or crop.checksum in held.checksums:
            original = first_seen.get(crop.data, "a picture in the holdout")
            cropping.leave_out(crop.picture, f"held out, and a copy of {original}")
        elif len(groups.get(crop.person, ())) == HOLDOUT_IMAGES:
            cropping.leave_out(crop.picture, f"held out, and past {HOLDOUT_IMAGES} images of one person")
        else:
            first_seen[crop.data] = crop.picture.name
            groups.setdefault(crop.person, []).append(crop)
    return groups


def _new_pairs(
    groups: Sequence[Sequence[Crop]], earlier: Sequence[ImagePair], earlier_people: int, random: np.random.Generator
) -> list[ImagePair]:
    """The new people's share of the pairs. Their non-matching ones may reach the earlier people too."""
    known = list(dict.fromkeys(image for pair in earlier for image in (pair.first, pair.second)))
    images = [*([crop.data for crop in group] for group in groups), known]
    most = max(2 * FOLDS, HOLDOUT_PAIRS * len(groups) // max(1, len(groups) + earlier_people))
    picked, same = choose_pairs([len(group) for group in groups], most, random, strangers=len(known))
    chosen = [images[person][image] for person, image in picked]
    return list(map(ImagePair, chosen[::2], chosen[1::2], same))


def _kept_origins(holdouts: Sequence[Holdout]) -> dict[str, Origin]:
    """In two holdouts a name is one person's, and a label's number is not."""
    origins: dict[str, Origin] = {}
    for holdout in holdouts:
        found, taken = read_origins(holdout.folder / HOLDOUT), {origin.person for origin in origins.values()}
        names = {origin.person: origins[key].person for key, origin in found.items() if key in origins}
        for name in sorted({origin.person for origin in found.values()} - names.keys()):
            names[name] = unused_name(name, taken) if name.isdecimal() else name
        origins |= {key: origin._replace(person=names[origin.person]) for key, origin in found.items()}
    return origins


def hold_out(
    people: Sequence[Person],
    wanted: int,
    folder: Path,
    *,
    kept: Sequence[Holdout],
    trained: Sequence[Listed],
    trust_names: bool,
    cropping: Cropping,
    seed: int,
) -> Held:
    """Write the `kept` holdouts into `folder` as one, with more people if they have fewer than `wanted`."""
    rows = list(dict.fromkeys(row for holdout in kept for row in holdout.people))
    size = len(rows) + sum(holdout.size for holdout in kept if not holdout.people)
    known = Recognised(people, cropping, kept, trained)
    held = _keep(kept, known, trust_names, cropping)
    held.size = size
    parts = [holdout.pairs for holdout in kept]
    origins = _kept_origins(kept)
    if wanted > size:
        random = np.random.default_rng(seed)
        others = [person for person in people if person not in held.people]
        chosen = _choose(others, wanted - size, known.trained_on(), held, random)
        groups = _distinct_crops(chosen, cropping, held)
        parts.append(_new_pairs(list(groups.values()), join_folds(parts), size, random))
        taken = {origin.person for origin in origins.values()}
        for person, crops in groups.items():
            checksums = tuple(crop.checksum for crop in crops)
            rows.append(Listed(person.name, len(crops), person.source, person.stable_name, checksums))
            held.checksums.update(checksums)
            name = unused_name(person.name, taken)
            origins |= {checksum(crop.data): Origin(name, cropping.reader.source_name(crop.picture)) for crop in crops}
        held.people.update(chosen)
        held.size += len(groups)
    if len(parts) == len(kept) == 1:
        held.pairs = len(parts[0])
        for name in (HOLDOUT, HELD_OUT, HELD_IMAGES):
            if (kept[0].folder / name).is_file():
                shutil.copyfile(kept[0].folder / name, folder / name)
    elif parts:
        pairs = join_folds(parts)
        held.pairs = len(pairs)
        images = [image for pair in pairs for image in pair[:2]]
        write_pairs(folder / HOLDOUT, images, [pair.same for pair in pairs])
        if origins.keys() >= set(map(checksum, set(images))):  # a holdout of version 0.1 has none
            write_origins(folder / HOLDOUT, images, origins)
        if rows:
            write_people(folder / HELD_OUT, rows)
    return held
