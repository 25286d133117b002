/* Raw access to the memory of arrays and tensors, whatever their dtype.
 *
 * A Span claims to be writable even when its source is not: pickle would otherwise make the
 * receiver's own copy read-only too. Nothing writes through one whose source is. */
#include "core.h"

typedef struct {
    PyObject_HEAD
    Py_buffer source;
} Span;

static PyObject *new_span(Py_buffer *source) {
    Span *self = PyObject_New(Span, &Span_Type);
    if (!self) return PyBuffer_Release(source), NULL;
    self->source = *source;
    return (PyObject *)self;
}

PyObject *span_of(PyObject *Py_UNUSED(module), PyObject *exporter) {
    /* No format is asked for, because NumPy has none for dates. */
    Py_buffer source;
    if (PyObject_GetBuffer(exporter, &source, PyBUF_ANY_CONTIGUOUS)) return NULL;
    return new_span(&source);
}

PyObject *span_in(PyObject *owner, void *address, Py_ssize_t bytes) {
    /* The tuple keeps the owner alive and, unlike the owner, has no buffer to release. Making it
     * may start a collection, so the owner is held first. */
    PyObject *holder = Py_BuildValue("(N)", Py_NewRef(owner));
    return holder ? new_span(&(Py_buffer){.buf = address, .len = bytes, .obj = holder}) : NULL;
}

PyObject *span_at(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (check_arity("span_at", count, 3, 3)) return NULL;
    void *address = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t bytes = PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (bytes < 0 || (!address && bytes))
        return PyErr_Format(PyExc_ValueError, "there are no %zd bytes at %p", bytes, address);
    return span_in(args[2], address ? address : "", bytes);
}

PyObject *copy_to(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (check_arity("copy_to", count, 3, 3)) return NULL;
    void *address = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t bytes = PyLong_AsSsize_t(args[1]);
    Py_buffer source;
    if (PyErr_Occurred() || PyObject_GetBuffer(args[2], &source, PyBUF_SIMPLE)) return NULL;
    Py_ssize_t found = source.len;
    bool fits = found == bytes && (address || !bytes);
    if (fits && bytes) memcpy(address, source.buf, (size_t)bytes);
    PyBuffer_Release(&source);
    if (fits) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "cannot copy %zd bytes into %zd", found, bytes);
}

static void Span_dealloc(Span *self) {
    PyBuffer_Release(&self->source);
    PyObject_Free(self);
}

static int Span_getbuffer(Span *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->source.buf, self->source.len, 0, flags);
}

static PyBufferProcs Span_buffer = {.bf_getbuffer = (getbufferproc)Span_getbuffer};

PyTypeObject Span_Type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "tensorwire.channels._native._core.Span",
    .tp_basicsize = sizeof(Span),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)Span_dealloc,
    .tp_as_buffer = &Span_buffer,
};
