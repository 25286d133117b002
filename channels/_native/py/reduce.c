/* The reductions of the common dtypes. Which instructions an element meets depends only on its
 * index and on the lengths, never on an address, so members get the same bits even for NaN. */
#include "core.h"

#define UNLOCKED_BYTES (64 << 10)

/* Every processor that we run on has vectors of this size. */
#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
typedef VECTOR(float, 16) Float32;
typedef VECTOR(double, 16) Float64;
typedef VECTOR(int32_t, 16) Int32;
typedef VECTOR(int64_t, 16) Int64;
typedef VECTOR(uint32_t, 16) Uint32;
typedef VECTOR(uint64_t, 16) Uint64;
typedef VECTOR(uint16_t, 8) Bfloat16;

#define SAME(x) (x)
#define SELECT(mask, a, b)                                                                         \
    (__typeof__(a))(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b)))
#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
#define MAX(a, b) SELECT(((a) > (b)) | ((a) != (a)), a, b)
#define MIN(a, b) SELECT(((a) < (b)) | ((a) != (a)), a, b)

static inline Float32 from_bfloat16(Bfloat16 half) {
    return (Float32)(__builtin_convertvector(half, Uint32) << 16);
}

/* To the nearest, and ties to even. The low bits of a NaN are 0 here, so it stays a NaN. */
static inline Bfloat16 to_bfloat16(Float32 value) {
    Uint32 bits = (Uint32)value;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Bfloat16);
}

#define EACH(count) _Pragma("GCC unroll 4") for (size_t i = 0; i < count; i++)

/* `count` vectors from `at`, of `width` bytes each. All parts are read before `out` is written. */
#define REDUCE(count, width, Stored, Wide, widen, narrow, combine, divides)                        \
    do {                                                                                           \
        Stored stored = {0};                                                                       \
        Wide total[count], next;                                                                   \
        EACH(count) memcpy(&stored, parts[0] + at + i * width, width), total[i] = widen(stored);   \
        for (size_t part = 1; part < part_count; part++) EACH(count) {                             \
            memcpy(&stored, parts[part] + at + i * width, width), next = widen(stored);            \
            total[i] = combine(total[i], next);                                                    \
        }                                                                                          \
        if (divides) EACH(count) total[i] /= (__typeof__(next[0]))part_count;                      \
        EACH(count) stored = narrow(total[i]), memcpy(out + at + i * width, &stored, width);       \
        at += count * width;                                                                       \
    } while (0)

#define KERNEL(name, Stored, ...)                                                                  \
    static void name(char *out, const char *const *parts, size_t part_count, size_t bytes) {       \
        size_t at = 0;                                                                             \
        while (at + 4 * sizeof(Stored) <= bytes) REDUCE(4, sizeof(Stored), Stored, __VA_ARGS__);   \
        while (at + sizeof((Stored){0}[0]) <= bytes)                                               \
            REDUCE(1, sizeof((Stored){0}[0]), Stored, __VA_ARGS__);                                \
    }

#define FLOATS(X, dtype, ...)                                                                      \
    X(dtype##_SUM, __VA_ARGS__, SUM, false)                                                        \
    X(dtype##_AVG, __VA_ARGS__, SUM, true)                                                         \
    X(dtype##_PRODUCT, __VA_ARGS__, PRODUCT, false)                                                \
    X(dtype##_MAX, __VA_ARGS__, MAX, false)                                                        \
    X(dtype##_MIN, __VA_ARGS__, MIN, false)

/* Unsigned sums wrap, as NumPy's signed ones do. */
#define INTEGERS(X, dtype, Signed, Unsigned)                                                       \
    X(dtype##_SUM, Unsigned, Unsigned, SAME, SAME, SUM, false)                                     \
    X(dtype##_MAX, Signed, Signed, SAME, SAME, MAX, false)                                         \
    X(dtype##_MIN, Signed, Signed, SAME, SAME, MIN, false)

#define ALL_KERNELS(X)                                                                             \
    FLOATS(X, float32, Float32, Float32, SAME, SAME)                                               \
    FLOATS(X, float64, Float64, Float64, SAME, SAME)                                               \
    FLOATS(X, bfloat16, Bfloat16, Float32, from_bfloat16, to_bfloat16)                             \
    INTEGERS(X, int32, Int32, Uint32)                                                              \
    INTEGERS(X, int64, Int64, Uint64)

ALL_KERNELS(KERNEL)

#define NAMED(name, ...) {#name, name},
static const struct {
    const char *name;
    Kernel kernel;
} kernels[] = {ALL_KERNELS(NAMED)};

int reduce_buffers(Kernel kernel, const Py_buffer *out, const Py_buffer *parts, size_t count) {
    const char *addresses[MAX_PARTS];
    for (size_t i = 0; i < count; i++) {
        if (parts[i].len != out->len)
            return PyErr_SetString(PyExc_ValueError, "the parts differ in size"), -1;
        addresses[i] = parts[i].buf;
    }
    PyThreadState *thread = out->len >= UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    kernel(out->buf, addresses, count, (size_t)out->len);
    if (thread) PyEval_RestoreThread(thread);
    return 0;
}

static PyObject *call_kernel(PyObject *index, PyObject *args) {
    Py_buffer out;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "w*O:reduce", &out, &given)) return NULL;
    PyObject *sequence = PySequence_Tuple(given);
    Py_ssize_t count = sequence ? PyTuple_GET_SIZE(sequence) : 0, held = 0;
    Py_buffer *parts = count && count <= MAX_PARTS ? PyMem_New(Py_buffer, (size_t)count) : NULL;
    if (sequence && !parts) PyErr_Format(PyExc_ValueError, "cannot reduce %zd parts", count);
    while (parts && held < count &&
           !PyObject_GetBuffer(PyTuple_GET_ITEM(sequence, held), &parts[held], PyBUF_SIMPLE))
        held++;
    int failed = !parts || held < count ||
                 reduce_buffers(kernels[PyLong_AsSize_t(index)].kernel, &out, parts, (size_t)count);
    while (held) PyBuffer_Release(&parts[--held]);
    PyMem_Free(parts);
    Py_XDECREF(sequence);
    PyBuffer_Release(&out);
    return failed ? NULL : Py_NewRef(Py_None);
}

Kernel kernel_of(PyObject *reducer) {
    if (!PyCFunction_Check(reducer) || PyCFunction_GET_FUNCTION(reducer) != call_kernel)
        return NULL;
    return kernels[PyLong_AsSize_t(PyCFunction_GET_SELF(reducer))].kernel;
}

PyObject *native_reducer(PyObject *Py_UNUSED(module), PyObject *name) {
    static PyMethodDef definition = {"reduce", call_kernel, METH_VARARGS, NULL};
    const char *wanted = PyUnicode_AsUTF8(name);
    if (!wanted) return NULL;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(kernels); i++) {
        if (strcmp(kernels[i].name, wanted)) continue;
        PyObject *function = PyLong_FromSize_t(i);
        if (function) Py_SETREF(function, PyCFunction_New(&definition, function));
        return function;
    }
    Py_RETURN_NONE;
}
