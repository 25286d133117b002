/* Copies many strided arrays in one call, during which no Python code runs on this thread. */
#include "../shm/copy.h"
#include "core.h"

/* A smaller copy is better left in the cache, for whoever reads it next. */
#define STREAMING_BYTES (16 << 20)

typedef struct {
    Py_buffer to, from;
} Pair;

/* The axes from `axes` on are contiguous in both, and hold `run` bytes. */
static void copy_axis(const Pair *pair, char *to, const char *from, int axis, int axes, size_t run,
                      bool streams) {
    tw_rows rows = {to, from, 0, 0, 1, run};
    if (axes) {
        rows.to_stride = pair->to.strides[axis], rows.from_stride = pair->from.strides[axis];
        rows.count = (size_t)pair->to.shape[axis];
    }
    if (axis + 1 >= axes) (streams ? tw_stream_rows : tw_copy_rows)(rows);
    for (ptrdiff_t i = 0; axis + 1 < axes && i < (ptrdiff_t)rows.count; i++)
        copy_axis(pair, to + i * rows.to_stride, from + i * rows.from_stride, axis + 1, axes, run,
                  streams);
}

static void copy_pair(const Pair *pair, bool streams) {
    Py_ssize_t run = pair->to.itemsize;
    int axes = pair->to.ndim;
    for (; axes; run *= pair->to.shape[--axes]) {
        bool is_dense = pair->to.strides[axes - 1] == run && pair->from.strides[axes - 1] == run;
        if (!is_dense && pair->to.shape[axes - 1] != 1) break;
    }
    if (pair->to.len) copy_axis(pair, pair->to.buf, pair->from.buf, 0, axes, (size_t)run, streams);
}

static int open_pair(Pair *pair, PyObject *arrays) {
    PyObject *to, *from;
    if (!PyArg_Parse(arrays, "(OO)", &to, &from) ||
        PyObject_GetBuffer(to, &pair->to, PyBUF_STRIDED) ||
        PyObject_GetBuffer(from, &pair->from, PyBUF_STRIDED_RO))
        return -1;
    bool fits = pair->to.ndim == pair->from.ndim && pair->to.itemsize == pair->from.itemsize;
    for (int i = 0; fits && i < pair->to.ndim; i++) fits = pair->to.shape[i] == pair->from.shape[i];
    if (!fits) PyErr_SetString(PyExc_ValueError, "the arrays differ in shape or item size");
    return -!fits;
}

PyObject *copy_arrays(PyObject *Py_UNUSED(module), PyObject *arrays) {
    if (!PyTuple_Check(arrays)) return PyErr_BadArgument(), NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(arrays), total = 0;
    Pair *pairs = PyMem_Calloc((size_t)count, sizeof(Pair));
    if (!pairs) return PyErr_NoMemory();
    int failed = 0;
    for (Py_ssize_t i = 0; !failed && i < count; i++) {
        failed = open_pair(&pairs[i], PyTuple_GET_ITEM(arrays, i));
        total += pairs[i].to.len;
    }
    if (!failed) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) copy_pair(&pairs[i], total >= STREAMING_BYTES);
        tw_end_streaming();
        Py_END_ALLOW_THREADS
    }
    for (Pair *pair = pairs; pair < pairs + count; pair++)
        PyBuffer_Release(&pair->to), PyBuffer_Release(&pair->from);
    PyMem_Free(pairs);
    return failed ? NULL : Py_NewRef(Py_None);
}
