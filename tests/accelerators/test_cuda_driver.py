"""The calls to NVIDIA's driver, through ctypes, on a C library that has its signatures."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels.transport.device.cuda_driver import NOT_READY, SHARED_EVENT, Driver
from tests.support import scripts
from tests.support.leaks import eventually

HANDLE = bytes(range(0, 256, 4))
#: Each needs more than 32 bits.
MEMORY, EVENT, STREAM = 0x7F1200000000, 0x561200000010, 0x561200000020

SOURCE = f"""
    #include <unistd.h>
    typedef struct {{ char reserved[64]; }} Handle;
    typedef unsigned long long Pointer;
    static void *const event = (void *){EVENT}, *const stream = (void *){STREAM};
    volatile int is_closing, is_busy = 1;

    static int is_wrong(Handle handle) {{
        for (int i = 0; i < 64; i++)
            if (handle.reserved[i] != (char)(4 * i)) return 1;
        return 0;
    }}
    int cuGetErrorName(int error, const char **name) {{
        *name = error == 1 ? "CUDA_ERROR_INVALID_VALUE" : 0;
        return error != 1;
    }}
    int cuIpcGetMemHandle(Handle *handle, Pointer of) {{
        for (int i = 0; i < 64; i++) handle->reserved[i] = (char)(4 * i);
        return of != {MEMORY};
    }}
    int cuIpcOpenMemHandle_v2(Pointer *pointer, Handle handle, unsigned flags) {{
        *pointer = {MEMORY};
        return is_wrong(handle) || flags != 1;
    }}
    int cuIpcCloseMemHandle(Pointer pointer) {{
        is_closing = 1;
        for (int i = 0; is_busy && i < 20000; i++) usleep(1000);
        return is_busy || pointer != {MEMORY};
    }}
    int cuEventCreate(void **made, unsigned flags) {{ *made = event; return flags != 6; }}
    int cuIpcGetEventHandle(Handle *handle, void *of) {{
        for (int i = 0; i < 64; i++) handle->reserved[i] = (char)(4 * i);
        return of != event;
    }}
    int cuIpcOpenEventHandle(void **made, Handle handle) {{
        *made = event;
        return is_wrong(handle);
    }}
    int cuEventRecord(void *of, void *on) {{ return of != event || (on && on != stream); }}
    int cuEventQuery(void *of) {{ return of != event ? 719 : is_busy ? 600 : 0; }}
    int cuEventDestroy_v2(void *of) {{ return of != event; }}
"""


@pytest.fixture
def library(tmp_path):
    source, path = scripts.write(tmp_path, SOURCE, name="driver.c"), tmp_path / "libcuda.so.1"
    scripts.run("-shared", "-fPIC", "-o", path, source, python="cc")
    return str(path)


def test_arguments_and_errors_arrive_whole(library):
    driver = Driver(library)
    assert driver.ipcOpenMemHandle(HANDLE) == MEMORY
    assert driver.eventCreateWithFlags(SHARED_EVENT) == driver.ipcOpenEventHandle(HANDLE) == EVENT
    assert driver.ipcGetMemHandle(MEMORY) == driver.ipcGetEventHandle(EVENT) == HANDLE
    driver.eventRecord(EVENT, STREAM)
    driver.eventRecord(EVENT, 0)
    assert driver.eventQuery(EVENT) == NOT_READY
    driver.eventDestroy(EVENT)
    with pytest.raises(RuntimeError, match="cuIpcOpenMemHandle_v2 gave CUDA_ERROR_INVALID_VALUE"):
        driver.ipcOpenMemHandle(bytes(64))
    with pytest.raises(RuntimeError, match=r"cuEventQuery gave an error \(719\)") as raised:
        driver.eventQuery(0)
    assert raised.value.status == 719


def test_other_threads_run_while_a_handle_closes(library):
    driver, symbols = Driver(library), ctypes.CDLL(library)
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(driver.ipcCloseMemHandle, MEMORY)
        eventually(lambda: ctypes.c_int.in_dll(symbols, "is_closing").value)
        ctypes.c_int.in_dll(symbols, "is_busy").value = 0
        closed.result()
    assert driver.eventQuery(EVENT) == 0
