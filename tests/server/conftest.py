import pytest

from specdial_dev.smol import DRAFT, fetch
from support import fleet
from support.upstream import import_first

import_first()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    models = fleet.tiny_models(tmp_path_factory.mktemp("tiny"))
    yield models
    models.stop()


@pytest.fixture(scope="module")
def smol():
    models = fleet.Models(fetch(), DRAFT)
    yield models
    models.stop()


@pytest.fixture(params=fleet.EVERY_WORKER)
def worker(request):
    return request.param


@pytest.fixture
def server(tiny, worker):
    return tiny.shared(worker)


@pytest.fixture
def plain(tiny, worker):
    return tiny.plain_like(worker)
