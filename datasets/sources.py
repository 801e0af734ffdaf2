"""Opening a dataset from a path, and a first look at whether it is usable."""

from pathlib import Path

import numpy as np

from facemill.datasets.folders import FolderSet, SameNames
from facemill.datasets.images import FIRST_EXTENSIONS, BadImage, Size, WrongSize, decode, fit
from facemill.datasets.lists import LIST_SUFFIXES, read_training_list
from facemill.datasets.sets import Dataset, FileSet, RecordSet, cached, index_files
from facemill.datasets.staging import finish_swap
from facemill.errors import FacemillError

TRIED = 32  # images of a set, before any long work on it


def _open_folder(path: Path, depth: int | None, same_names: SameNames | None, begun_on: str | None) -> FolderSet:
    if begun_on:
        earlier = FolderSet(path, depth or 1, FIRST_EXTENSIONS)
        if earlier.fingerprint == begun_on:
            return earlier
    dataset = FolderSet(path, depth)
    dataset.check_layout(same_names)
    return dataset


def open_dataset(
    path: Path, person_depth: int | None = None, same_names: SameNames | None = None, begun_on: str | None = None
) -> Dataset:
    """Open a `.rec` file, a folder that holds `train.rec`, a folder of one subfolder per person, or a list.

    `begun_on` is the fingerprint that a stored run has. A run begun by version 0.1, which read fewer kinds of image
    and refused fewer layouts, gets the folder as it had it then.
    """
    dataset: Dataset
    if not path.exists():
        raise FacemillError(f"{path} does not exist")
    finish_swap(path if path.is_dir() else path.parent)
    if (path / "train.rec").exists():
        path /= "train.rec"
    if path.is_dir():
        dataset = _open_folder(path, person_depth, same_names, begun_on)
    elif not path.is_file():
        raise FacemillError(f"{path} is not a dataset, but a pipe or a device")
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
