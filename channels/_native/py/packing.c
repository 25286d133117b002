/* Copies many small arrays into one buffer, and out of it, for the buckets of a collective. From
 * Python, each copy would cost more to call than to make. */
#include "core.h"

typedef struct {
    Py_buffer whole;
    Py_ssize_t rows, row_bytes;
    bool is_packing;
} Packing;

/* `part` is a buffer or an address. Each row has `width` bytes of it, from `column` on. */
static int copy_part(const Packing *packing, PyObject *part, Py_ssize_t column, Py_ssize_t width) {
    Py_buffer own = {.len = width * packing->rows};
    if (PyLong_Check(part)) {
        if (!(own.buf = PyLong_AsVoidPtr(part)) && PyErr_Occurred()) return -1;
    } else if (PyObject_GetBuffer(part, &own, packing->is_packing ? PyBUF_SIMPLE : PyBUF_WRITABLE))
        return -1;
    bool fits = own.len == width * packing->rows && (own.buf || !width);
    for (Py_ssize_t row = 0; fits && width && row < packing->rows; row++) {
        char *together = (char *)packing->whole.buf + row * packing->row_bytes + column;
        char *apart = (char *)own.buf + row * width;
        if (packing->is_packing) memcpy(together, apart, (size_t)width);
        else memcpy(apart, together, (size_t)width);
    }
    PyBuffer_Release(&own);
    if (!fits) PyErr_SetString(PyExc_ValueError, "an array does not have the size that was agreed");
    return fits ? 0 : -1;
}

static int copy_each(const Packing *packing, PyObject *parts, PyObject *widths) {
    Py_ssize_t column = 0;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(parts); index++) {
        Py_ssize_t width = PyLong_AsSsize_t(PyTuple_GET_ITEM(widths, index));
        if (width == -1 && PyErr_Occurred()) return -1;
        if (width < 0 || width > packing->row_bytes - column)
            return PyErr_SetString(PyExc_ValueError, "the parts do not fit in the rows"), -1;
        if (copy_part(packing, PyTuple_GET_ITEM(parts, index), column, width)) return -1;
        column += width;
    }
    return 0;
}

PyObject *copy_parts(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *whole, *parts, *widths;
    Packing packing;
    int is_packing;
    if (!PyArg_ParseTuple(arguments, "OnO!O!p", &whole, &packing.rows, &PyTuple_Type, &parts,
                          &PyTuple_Type, &widths, &is_packing))
        return NULL;
    if (packing.rows < 1 || PyTuple_GET_SIZE(parts) != PyTuple_GET_SIZE(widths))
        return PyErr_Format(PyExc_ValueError, "there must be a row, and a width for each part");
    if (PyObject_GetBuffer(whole, &packing.whole, is_packing ? PyBUF_WRITABLE : PyBUF_SIMPLE))
        return NULL;
    packing.is_packing = is_packing;
    packing.row_bytes = packing.whole.len / packing.rows;
    int failed = copy_each(&packing, parts, widths);
    PyBuffer_Release(&packing.whole);
    return failed ? NULL : Py_NewRef(Py_None);
}
