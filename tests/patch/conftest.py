import ctypes

import pytest

import elfprobe


@pytest.fixture(scope="session")
def target(hook_case):
    return ctypes.CDLL(hook_case("libtarget.so"), use_errno=True)


@pytest.fixture(autouse=True)
def nothing_stays_hooked():
    yield
    left = elfprobe.active_hooks()
    elfprobe.restore_all()
    assert left == []
