"""Freeze the wall clock for Python and for every native library that asks `clock_gettime`."""

import time
from ctypes import CFUNCTYPE, POINTER, c_int, c_long
from datetime import UTC, datetime

import elfprobe

MOMENT = datetime(2001, 9, 9, 1, 46, 40, tzinfo=UTC)


def frozen(original, clock, timespec):
    if clock != time.CLOCK_REALTIME:
        return original(clock, timespec)
    timespec[0], timespec[1] = int(MOMENT.timestamp()), 0
    return 0


prototype = CFUNCTYPE(c_int, c_int, POINTER(c_long))
with elfprobe.hook("libc.so.6", "clock_gettime", frozen, prototype=prototype):
    time.sleep(0.01)
    print("inside:", datetime.now(UTC))
print("outside:", datetime.now(UTC))
