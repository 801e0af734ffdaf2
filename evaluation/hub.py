"""`hf:OWNER/NAME`: a model from Hugging Face, through its client and in its cache. No code is fetched."""

from pathlib import Path

from facemill.errors import FacemillError, some

HUB = "hf:"
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".onnx")  # the least processed first


def choose_file(names: list[str], spec: str) -> str:
    """A repository's one model, which it may hold in several formats."""
    of_suffix = [[name for name in names if name.lower().endswith(suffix)] for suffix in SUFFIXES]
    models = [name for found in of_suffix for name in found]
    if not models:
        raise FacemillError(f"{spec} has no file of the kinds {', '.join(SUFFIXES)}")
    if any(found[1:] for found in of_suffix) or len({Path(name).stem for name in models}) > 1:
        raise FacemillError(f"{spec} has several models ({some(models)}). Name one, as in {spec}/{models[0]}")
    return models[0]


def fetch_model(spec: str) -> Path:
    """`hf:OWNER/NAME`, or `hf:OWNER/NAME/FILE`. What has been fetched once opens without the network too."""
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    owner, name, file = [*spec.removeprefix(HUB).strip("/").split("/", 2), "", ""][:3]
    repository = f"{owner}/{name}"
    if not (owner and name):
        raise FacemillError(f"{spec} must be {HUB}OWNER/NAME, or {HUB}OWNER/NAME/FILE")
    try:
        try:
            names = list_repo_files(repository)
        except Exception as offline:  # the client raises many kinds, for the network, the hub and the cache
            try:
                cached = Path(snapshot_download(repository, local_files_only=True))
            except Exception:
                raise offline from None
            names = [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
        file = file or choose_file(names, spec)
        for config in (each for each in names if Path(each).name == "model.yaml"):  # it has CVLface's colour order
            hf_hub_download(repository, config)
        return Path(hf_hub_download(repository, file))
    except FacemillError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FacemillError(f"cannot fetch {spec} from Hugging Face: {cause}") from None
