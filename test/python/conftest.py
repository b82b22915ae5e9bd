import logging

import pytest
import torch

from husk._trace import sketches


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUSK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    logging.disable(logging.NOTSET)  # The conformance runner turns logging off.
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def sketching(monkeypatch):
    """Every model counts as a large one."""
    monkeypatch.setattr(sketches, "MIN_MODEL", 0)
    monkeypatch.setattr(sketches, "MIN_OPERAND", 2)
