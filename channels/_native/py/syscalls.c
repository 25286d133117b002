/* System calls that `os` lacks in a Python that was built for an old glibc, as conda's are. */
#include "core.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* on x86-64 and aarch64 alike */
#endif

static PyObject *descriptor_or_error(long fd) {
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyObject *call_memfd_create(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s:memfd_create", &name)) return NULL;
    return descriptor_or_error(memfd_create(name, MFD_CLOEXEC));
}

PyObject *call_pidfd_open(PyObject *Py_UNUSED(module), PyObject *args) {
    int pid;
    if (!PyArg_ParseTuple(args, "i:pidfd_open", &pid)) return NULL;
    return descriptor_or_error(syscall(SYS_pidfd_open, pid, 0));
}
