import logging

import matplotlib
import pytest
from hypothesis import settings

from pymc_scientist import registry

matplotlib.use("Agg")
logging.getLogger("pymc").setLevel(logging.ERROR)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    """Methods that a test registers do not outlive it."""
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
