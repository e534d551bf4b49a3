import shutil

import pytest

from tests.interop.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def llama(saved_llama, tmp_path):
    """A checkpoint's folder that the test may change."""
    return shutil.copytree(saved_llama, tmp_path / "llama")
