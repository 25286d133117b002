"""The process that Ray takes for a worker. It lives as long as the forked worker does."""

import ctypes
import marshal
import os
import select
import signal
import socket
import sys

SYS_PIDFD_OPEN = 434


def ask_for_a_worker(server, address):
    """Its pid, or None if the server declines."""
    server.connect(address)
    socket.send_fds(server, [b"!"], [0, 1, 2])
    blocked = [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, ())]
    request = sys.argv[1:], dict(os.environ), os.getcwd(), os.getpgrp(), blocked
    server.sendall(marshal.dumps(request))
    return int(server.recv(32) or 0) or None


def main():
    address, script = os.environ["FORKED_RAY_WORKERS"].split(os.pathsep)
    with socket.socket(socket.AF_UNIX) as server:
        if os.environ.get("FRESH_RAY_WORKERS") or not (pid := ask_for_a_worker(server, address)):
            os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])
        # conda's Pythons lack os.pidfd_open. It fails if the worker has already ended.
        if (worker := ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)) >= 0:
            select.select([worker], [], [])


main()
