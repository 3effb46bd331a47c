"""Runs a command on a terminal of its own."""

import fcntl
import os
import pty
import struct
import subprocess
import termios
from contextlib import suppress


def on_terminal(command, columns=80):
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    with subprocess.Popen(list(map(str, command)), stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # the end of the output
            while block := os.read(controller, 65536):
                shown += block
    os.close(controller)
    return shown.decode()
