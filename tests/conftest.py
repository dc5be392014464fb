import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def raises_immediately(device):
    """The CUDA kernels, real or emulated, store a range error for the host to raise later."""
    return device == "cpu" and "FASTBDR_EMULATE_CUDA" not in os.environ


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_directory():
    if "FASTBDR_DATA" not in os.environ:
        pytest.skip("FASTBDR_DATA is not set to the directory of the large data sets")
    return Path(os.environ["FASTBDR_DATA"])
