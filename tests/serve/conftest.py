import pytest

from tests.support import scripted_model
from tests.support.driving import SMOL
from tests.support.endpoints import serving


@pytest.fixture(scope="package")
def serve(tmp_path_factory, shared_compile_cache):
    def start(*arguments):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(shared_compile_cache)}
        return serving(tmp_path_factory.mktemp("home"), "--device=cpu", "--compile=never", *arguments, env=cache)

    return start


@pytest.fixture(scope="module")
def scripted(serve, tmp_path_factory):
    """The endpoint with the model that calls a tool."""
    folder = scripted_model.save(tmp_path_factory.mktemp("scripted"))
    with serve(folder, "--context=1024") as server:
        server.model = folder
        yield server


@pytest.fixture(scope="module")
def smol(serve):
    with serve(SMOL, "--dtype=float32", "--context=512") as server:
        yield server.client
