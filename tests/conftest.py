import pytest
from hypothesis import HealthCheck, settings

from support import Builder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def amd_case(tmp_path_factory):
    return Builder("amd", tmp_path_factory.mktemp("fixtures"))


@pytest.fixture(scope="session")
def elf_case(tmp_path_factory):
    return Builder("elf", tmp_path_factory.mktemp("fixtures"))
