"""Opening a dataset from a path, and a first look at whether it is usable."""

from pathlib import Path

import numpy as np

from facemill.datasets.folders import FolderSet
from facemill.datasets.images import BadImage, Size, WrongSize, decode, fit
from facemill.datasets.lists import LIST_SUFFIXES, read_training_list
from facemill.datasets.sets import Dataset, FileSet, RecordSet, cached, index_files
from facemill.errors import FacemillError

TRIED = 32  # images of a set, before any long work on it


def open_dataset(path: Path, person_depth: int | None = None) -> Dataset:
    """Open a `.rec` file, a folder that holds `train.rec`, a folder of one subfolder per person, or a list."""
    dataset: Dataset
    if not path.exists():
        raise FacemillError(f"{path} does not exist")
    if (path / "train.rec").exists():
        dataset = RecordSet(path / "train.rec")
    elif path.is_dir():
        dataset = FolderSet(path, person_depth)
    elif path.suffix.lower() == ".rec":
        dataset = RecordSet(path)
    elif path.suffix.lower() in LIST_SUFFIXES:
        dataset = FileSet(path, path.parent, cached(lambda: index_files(read_training_list(path)), path))
    else:
        raise FacemillError(f"{path} is not a dataset: give a .rec file, a .lst file or a folder")
    if not len(dataset):
        layout = " in subfolders, one for each person, and no train.rec" if path.is_dir() else ""
        raise FacemillError(f"{path} holds no images{layout}")
    return dataset


def check_usable(dataset: Dataset, size: Size, resize: bool, for_photos: str) -> None:
    """Refuse a set whose images are mostly unusable: that is a wrong path or unaligned photos, not damage."""
    errors: dict[int, BadImage] = {}
    tried = np.unique(np.linspace(0, len(dataset) - 1, TRIED).astype(int)).tolist()
    for index in tried:
        try:
            fit(decode(dataset.read(index)), size, resize)
        except BadImage as error:
            errors[index] = error
    wrong_size = [index for index, error in errors.items() if isinstance(error, WrongSize)]
    if 4 * len(errors) > 3 * len(tried) or 4 * len(wrong_size) > len(tried):
        index = (wrong_size or list(errors))[0]
        remedy = f" {for_photos}, or --resize if they are aligned crops." if wrong_size else ""
        raise FacemillError(
            f"{len(errors)} of {len(tried)} images tried from {dataset.path} are unusable, such as "
            f"{dataset.name(index)}: {errors[index]}.{remedy}"
        )
