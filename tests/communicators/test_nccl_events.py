"""The calls to NVIDIA's driver, against a small C library of the same name."""

import shutil
import subprocess

import pytest

from tests.support import scripts

DRIVER = """
#include <stdint.h>
#include <unistd.h>

static __thread int mode;
int cuThreadExchangeStreamCaptureMode(int *next) {
    int last = mode;
    mode = *next, *next = last;
    return 0;
}
int own_mode(void) { return mode; }
/* An event's low half is its status. Its high half is a socket to greet, and then to wait on. */
int cuEventQuery(void *event) {
    char byte = 0;
    int socket = (uintptr_t)event >> 32;
    if (socket && (write(socket, &byte, 1) != 1 || read(socket, &byte, 1) != 1)) return 1;
    return (int)(uintptr_t)event;
}
"""

PROGRAM = """
import ctypes, signal, socket, sys, threading
from contextlib import closing, nullcontext
from tensorwire.channels.communicators.nccl.device import Mark
from tensorwire.channels.communicators.nccl import events as nccl_events

signal.alarm(60)
driver = ctypes.CDLL(sys.argv[1])

def is_done(address):
    parts = {"__module__": "torch.cuda.streams", "cuda_event": address, "query": lambda _: 1 / 0}
    try:
        return Mark("torch", type("Event", (), parts)()).is_done()
    except ZeroDivisionError:
        return "asked torch"

ours, theirs = socket.socketpair()
threading.Thread(target=lambda: ours.send(ours.recv(1))).start()  # which needs the GIL
print([is_done(address) for address in (theirs.fileno() << 32, 600, 700)])
nccl_events.ANSWER_SECONDS = 60
with closing(nccl_events.Reaper(lambda: print(driver.own_mode()), nullcontext)) as reaper:
    reaper.reap()
print(driver.own_mode())
"""


def test_a_query_releases_the_gil_and_the_reapers_spare_captures(tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    library = tmp_path / "libcuda.so.1"
    options = ("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-")
    subprocess.run([compiler, *options], input=DRIVER, text=True, check=True)
    printed = scripts.run("-c", PROGRAM, library)
    assert printed.splitlines() == ["[True, False, 'asked torch']", "2", "0"]
