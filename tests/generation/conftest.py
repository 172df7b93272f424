import pytest

import lampwork as lw
from tests.generation import models
from tests.packaging.zips import ONE_TARGET


@pytest.fixture(scope="session")
def llama():
    return models.build("llama")


@pytest.fixture(scope="session")
def llama_package(llama, tmp_path_factory):
    """Its cache holds two sequences of the longest kind."""
    generator = lw.generator(llama, models.tokenizer(), max_length=256, cache_tokens=512, max_sequences=8)
    return generator.export(tmp_path_factory.mktemp("generators") / "llama.lwp", targets=ONE_TARGET)


@pytest.fixture
def chat(llama_package):
    return lw.load(llama_package)
