"""Packing labelled images from any sources into one RecordIO set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from facemill import files
from facemill.datasets.align import Cropper
from facemill.datasets.boxes import check_boxes
from facemill.datasets.cropping import Cropping, Note
from facemill.datasets.detection import Detector
from facemill.datasets.earlier import read_holdouts
from facemill.datasets.fixes import apply_fixes
from facemill.datasets.folders import FolderSet, SameNames
from facemill.datasets.holding import Held, hold_out
from facemill.datasets.holdout import HELD_IMAGES, HELD_OUT, HOLDOUT
from facemill.datasets.images import decode, encode, sheet
from facemill.datasets.names import LABELS, Listed, read_people, write_people
from facemill.datasets.people import Person, Reader, gather
from facemill.datasets.prealigned import sample_crops
from facemill.datasets.recordio import write_set
from facemill.datasets.sets import Dataset, FileSet, RecordSet
from facemill.datasets.source_files import SOURCES, writing_sources
from facemill.datasets.staging import INDEX, RECORDS, finish_swap, staged
from facemill.errors import FacemillError, some

LEFT_OUT, NOTES, CONTACT_SHEET = "left_out.tsv", "notes.tsv", "contact_sheet.jpg"
OUTPUTS = (RECORDS, INDEX, "property", LABELS, SOURCES, LEFT_OUT, NOTES, CONTACT_SHEET, HOLDOUT, HELD_OUT, HELD_IMAGES)
SHEET_FACES = 100
CHECKSUMS = 3  # of each person in labels.tsv, to know them again under another name
MOST_LOST = 0.1  # the share of a set that its replacement may lack because pictures have become unusable
FEW_LOST = 5  # pictures, which any set may lose


@dataclass(frozen=True)
class Options:
    align: bool = False
    detector: Path | None = None
    resize: bool = False
    same_names: SameNames | None = None
    fixes: Path | None = None
    holdout: int = 0  # people, at least
    seed: int = 0
    keep_holdout: Sequence[Path] = ()  # packed folders, beyond the output and the sources
    drop_holdout: bool = False  # those of the output and the sources
    overwrite: bool = False


@dataclass(frozen=True)
class Summary:
    people: int
    images: int
    held_out: int
    pairs: int
    remarks: list[str]  # on the sources and the holdout as a whole
    left_out: list[tuple[str, str]]  # each picture with the reason
    notes: list[tuple[str, Note]]  # on pictures that were used


def _check_for_alignment(sources: Sequence[Dataset], detector: Detector) -> tuple[list[Dataset], list[str]]:
    """The sources whose 112x112 images must be aligned although they claim to be, and what was found of each."""
    not_aligned, remarks = [], []
    for source in sources:
        if isinstance(source, FileSet):
            check_boxes(source.path, *source.boxes, source.name)
        sample = sample_crops(source, detector)
        if sample is None:
            continue
        if not sample.is_aligned:
            not_aligned.append(source)
        action = "are kept as they are" if sample.is_aligned else "are aligned anew"
        finding = f"{sample.moved} of {sample.faces} faces tried were off the template"
        remarks.append(
            f"The 112x112 images of {source.path} {action}: {finding if sample.faces else 'no face was found'}"
        )
    return not_aligned, remarks


def _hold_out(
    people: Sequence[Person], sources: Sequence[Dataset], folder: Path, building: Path, cropping: Cropping, how: Options
) -> Held:
    """Earlier packs are the set that is being replaced, the sources that are packed sets, and those the user names."""
    for other in how.keep_holdout:
        finish_swap(other)
        if not (other / HOLDOUT).exists():
            raise FacemillError(f"--keep-holdout {other}: there is no {HOLDOUT} in it")
    inherited = [folder, *(source.path.parent for source in sources if source.path.name == RECORDS)]
    kept = read_holdouts(how.keep_holdout if how.drop_holdout else [*inherited, *how.keep_holdout])
    tables = [each / LABELS for each in (*inherited, *how.keep_holdout)] if how.holdout or kept else []
    return hold_out(
        people,
        how.holdout,
        building,
        kept=kept,
        trained=[row for table in tables for row in read_people(table).values()],
        trust_names=how.same_names != "apart",
        cropping=cropping,
        seed=how.seed,
    )


def _write_training_set(people: Sequence[Person], held: Held, building: Path, cropping: Cropping) -> list[int]:
    """Returns each person's number of images."""
    numbers = {person: number for number, person in enumerate(people)}
    stride = -(-sum(person.count for person in people) // SHEET_FACES)
    sample, checksums = [], defaultdict[Person, list[str]](list)

    def images(note_source: Callable[[str], None]) -> Iterator[tuple[bytes, int]]:
        place = 0
        for crop in cropping.crops(people, "packing", None if held.checksums else CHECKSUMS):
            if crop.checksum in held.checksums or crop.picture in held.pictures:
                cropping.leave_out(crop.picture, "a copy of a picture in the holdout, where it is another person's")
                continue
            if crop.checksum and len(checksums[crop.person]) < CHECKSUMS:
                checksums[crop.person].append(crop.checksum)
            if place % stride == 0:
                sample.append(decode(crop.data))
            place += 1
            note_source(cropping.reader.source_name(crop.picture))
            yield crop.data, numbers[crop.person]

    with writing_sources(building) as note_source:
        counts = write_set(building, images(note_source), cropping.cropper.size)
    if not counts:
        causes = some((": ".join(each) for each in cropping.left_out), 3)
        raise FacemillError(f"no image is usable: {causes}" if people else "everybody in the sources is held out")
    packed = ((people[number], count) for number, count in counts.items())
    write_people(
        building / LABELS,
        (Listed(each.name, count, each.source, each.stable_name, tuple(checksums[each])) for each, count in packed),
    )
    (building / CONTACT_SHEET).write_bytes(encode(sheet(sample, 10), 90))
    return list(counts.values())


def _refuse_loss(folder: Path, images: int, cropping: Cropping) -> None:
    """A set is not replaced by what is left of a source that had gone bad before the pack began."""
    if cropping.unusable <= FEW_LOST:
        return
    try:
        before = len(RecordSet(folder / RECORDS))
    except (FacemillError, OSError):
        return  # there is no set to lose
    if min(before - images, cropping.unusable) > max(FEW_LOST, MOST_LOST * before):
        raise FacemillError(
            f"{cropping.unusable:,} pictures are unusable, such as {': '.join(cropping.left_out[-1])}. That would "
            f"replace the {before:,} images in {folder} with {images:,}, so nothing was replaced. Mend the source, or "
            "pack into another folder."
        )


def pack(sources: Sequence[Dataset], folder: Path, how: Options) -> Summary:
    cropper = Cropper(how.align, how.detector, how.resize)
    everybody = gather(sources, how.same_names)
    with staged(folder, OUTPUTS) as building:
        if not how.overwrite and (present := [name for name in OUTPUTS if (folder / name).exists()]):
            raise FacemillError(
                f"{folder} already holds {some(present, 3)}. Choose another folder, or pass --overwrite."
            )
        reader = Reader(sources)
        not_aligned, remarks = _check_for_alignment(sources, Detector(how.detector)) if how.align else ([], [])
        numbered = dict.fromkeys(person.source for person in everybody if not person.stable_name)
        if numbered and len(sources) > 1:
            remarks.append(
                f"The people of {some(numbered)} have only numbers, so each is a class apart from all others"
            )
        cropping = Cropping(reader, cropper, not_aligned)
        cropping.left_out += [each for s in sources if isinstance(s, FolderSet) for each in s.left_out.items()]
        if how.fixes:
            fixed = apply_fixes(how.fixes, everybody, reader)
            everybody = fixed.people
            remarks.append(fixed.remark)
            for picture in fixed.dropped:
                cropping.leave_out(picture, f"dropped by {how.fixes.name}")
        held = _hold_out(everybody, sources, folder, building, cropping, how)
        counts = _write_training_set([each for each in everybody if each not in held.people], held, building, cropping)
        _refuse_loss(folder, sum(counts), cropping)
        files.write_table(building / LEFT_OUT, [("picture", "reason"), *cropping.left_out])
        if cropping.notes:
            rows = ((picture, *note) for picture, note in cropping.notes)
            files.write_table(building / NOTES, [("picture", "note", "detail"), *rows])
    return Summary(
        people=len(counts),
        images=sum(counts),
        held_out=held.size,
        pairs=held.pairs,
        remarks=remarks + held.remarks,
        left_out=cropping.left_out,
        notes=cropping.notes,
    )
