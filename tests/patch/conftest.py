"""These fixtures need nothing but pytest, because they also run under emulation."""

import ctypes

import pytest

import elfprobe
from support import Builder


@pytest.fixture(scope="session")
def hook_case(tmp_path_factory):
    return Builder("hooks", tmp_path_factory.mktemp("fixtures"))


@pytest.fixture(scope="session")
def target(hook_case):
    return ctypes.CDLL(hook_case("libtarget.so"), use_errno=True)


@pytest.fixture(autouse=True)
def nothing_stays_hooked():
    yield
    left = elfprobe.active_hooks()
    elfprobe.restore_all()
    assert left == []
