import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import halftile as ht

settings.register_profile(
    "quick",
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
# pytest --hypothesis-profile=long
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = ht.get_num_threads()
    yield
    ht.set_num_threads(threads)
