import warnings

import pytest

from lampwork.store import CacheWarning, make_key
from lampwork.support import config


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", CacheWarning)
        yield


@pytest.fixture
def key(tmp_path):
    return make_key(str(tmp_path))


@pytest.fixture
def options(tmp_path):
    return config.resolve(cache_dir=tmp_path / "cache")
