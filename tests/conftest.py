import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
os.environ.update(CUDA_VISIBLE_DEVICES="", PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = CACHE.name

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from facemill.datasets.synthetic import write_faces  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def mpirun_folder(monkeypatch):
    """A killed mpirun leaves files named by its process number, and a later one with that number cannot start."""
    monkeypatch.setenv("PRTE_MCA_prte_tmpdir_base", tempfile.mkdtemp(dir=CACHE.name))


@pytest.fixture(params=["mxnet", "torch"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """A packed set of 23 drawn people, which no rank count from 2 to 22 divides, and a holdout.bin."""
    folder = tmp_path_factory.mktemp("faces")
    write_faces(folder, people=23, images=6, held_out=8, pairs=40)
    return folder


@pytest.fixture(scope="session")
def trained(faces, tmp_path_factory):
    """A finished run on those people."""
    from support import train

    folder = tmp_path_factory.mktemp("trained") / "run"
    train(faces, folder, "mxnet", max_update=60, batch_size=16, log_every=20)
    return folder


@pytest.fixture(scope="session")
def data():
    if "FACEMILL_TEST_DATA" not in os.environ:
        pytest.skip("FACEMILL_TEST_DATA is not set")
    return Path(os.environ["FACEMILL_TEST_DATA"])


@pytest.fixture(scope="session")
def published(data):
    return f"{data}/models/mobilefacenet-y1/model,0"


@pytest.fixture(scope="session")
def mx():
    from facemill.engines.mxnet_import import mx

    return mx
