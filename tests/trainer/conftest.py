import pytest

from tests.trainer.scripts import store_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return store_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
