/* A short way to pickle and load the commonest small values: None, bools, numbers, ASCII text,
 * bytes, and tuples, lists and dicts of those. It writes an ordinary pickle, so any reader can load
 * it, and gives up on anything else. No Python code runs while it writes. */
#include "core.h"

#include <math.h>

#define MAX_DEPTH 8

typedef struct {
    unsigned char *next, *end;
} Output;

static bool put(Output *output, int opcode, const void *data, size_t bytes) {
    if ((size_t)(output->end - output->next) <= bytes) return false;
    *output->next++ = (unsigned char)opcode;
    if (bytes) memcpy(output->next, data, bytes);
    output->next += bytes;
    return true;
}

static bool put_integer(Output *output, PyObject *value) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    unsigned char data[9] = {8};
    for (int i = 0; i < 8; i++) data[1 + i] = (unsigned char)((unsigned long long)number >> 8 * i);
    if (overflow) return false;
    return number == (int32_t)number ? put(output, 'J', data + 1, 4) : put(output, 0x8a, data, 9);
}

static bool put_float(Output *output, double number) {
    uint64_t bits;
    unsigned char data[8];
    memcpy(&bits, &number, sizeof bits);
    for (int i = 0; i < 8; i++) data[i] = (unsigned char)(bits >> 8 * (7 - i));
    return put(output, 'G', data, 8);
}

/* The length takes an opcode's place before the data. */
static bool put_short(Output *output, int opcode, const void *data, Py_ssize_t bytes) {
    return bytes < 256 && put(output, opcode, NULL, 0) &&
           put(output, (int)bytes, data, (size_t)bytes);
}

/* There is no memo, so what turns up twice arrives as two objects. That must not happen to a list
 * or dict, nor to a tuple with a NaN in it, which equals only itself. */
static bool put_value(Output *output, PyObject *value, int depth, bool may_repeat) {
    if (value == Py_None) return put(output, 'N', NULL, 0);
    if (PyBool_Check(value)) return put(output, value == Py_True ? 0x88 : 0x89, NULL, 0);
    if (PyLong_CheckExact(value)) return put_integer(output, value);
    if (PyFloat_CheckExact(value))
        return !(may_repeat && isnan(PyFloat_AS_DOUBLE(value))) &&
               put_float(output, PyFloat_AS_DOUBLE(value));
    if (PyBytes_CheckExact(value))
        return put_short(output, 'C', PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    if (PyUnicode_CheckExact(value))
        return PyUnicode_IS_COMPACT_ASCII(value) &&
               put_short(output, 0x8c, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value));
    bool is_tuple = PyTuple_CheckExact(value), is_dict = PyDict_CheckExact(value);
    may_repeat |= depth && Py_REFCNT(value) > 1;
    if (!(is_tuple || (!may_repeat && (is_dict || PyList_CheckExact(value))))) return false;
    if (depth == MAX_DEPTH || !put(output, '(', NULL, 0)) return false;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; is_dict && PyDict_Next(value, &position, &key, &item);)
        if (!put_value(output, key, depth + 1, may_repeat) ||
            !put_value(output, item, depth + 1, may_repeat))
            return false;
    for (Py_ssize_t i = 0; !is_dict && i < PySequence_Fast_GET_SIZE(value); i++)
        if (!put_value(output, PySequence_Fast_GET_ITEM(value, i), depth + 1, may_repeat))
            return false;
    return put(output, is_tuple ? 't' : is_dict ? 'd' : 'l', NULL, 0);
}

PyObject *dump_plain(PyObject *Py_UNUSED(module), PyObject *value) {
    unsigned char pickle[TW_INLINE_BYTES];
    Output output = {pickle, pickle + sizeof pickle};
    if (!put(&output, 0x80, "\5", 1) || !put_value(&output, value, 0, false) ||
        !put(&output, '.', NULL, 0))
        Py_RETURN_NONE;
    return PyBytes_FromStringAndSize((char *)pickle, output.next - pickle);
}

typedef struct {
    const unsigned char *next, *end;
} Input;

/* Each of these gives NULL, with no error set, for what `dump_plain` would not have written. */
static const unsigned char *take(Input *input, size_t bytes) {
    return (size_t)(input->end - input->next) < bytes ? NULL : (input->next += bytes) - bytes;
}

static PyObject *take_number(Input *input, int opcode) {
    size_t bytes = opcode == 'J' ? 4 : 8;
    const unsigned char *data = opcode == 0x8a ? take(input, 1) : (const unsigned char *)"\10";
    if (!data || *data != 8 || !(data = take(input, bytes))) return NULL;
    uint64_t bits = 0;
    for (size_t i = 0; i < bytes; i++) bits = bits << 8 | data[opcode == 'G' ? i : bytes - 1 - i];
    if (opcode != 'G') return PyLong_FromLongLong(bytes == 4 ? (int32_t)bits : (int64_t)bits);
    double number;
    memcpy(&number, &bits, sizeof number);
    return PyFloat_FromDouble(number);
}

static PyObject *take_short(Input *input, bool is_text) {
    const unsigned char *length = take(input, 1), *data = length ? take(input, *length) : NULL;
    if (!data) return NULL;
    return is_text ? PyUnicode_DecodeUTF8((const char *)data, *length, "surrogatepass")
                   : PyBytes_FromStringAndSize((const char *)data, *length);
}

static PyObject *as_dict(PyObject *items) {
    PyObject *dict = PyList_GET_SIZE(items) % 2 ? NULL : PyDict_New();
    for (Py_ssize_t i = 0; dict && i < PyList_GET_SIZE(items); i += 2)
        if (PyDict_SetItem(dict, PyList_GET_ITEM(items, i), PyList_GET_ITEM(items, i + 1)))
            Py_CLEAR(dict);
    return dict;
}

static PyObject *take_value(Input *input, int depth) {
    const unsigned char *opcode = take(input, 1);
    if (!opcode) return NULL;
    if (*opcode == 'N') return Py_NewRef(Py_None);
    if (*opcode == 0x88 || *opcode == 0x89) return PyBool_FromLong(*opcode == 0x88);
    if (*opcode == 'J' || *opcode == 'G' || *opcode == 0x8a) return take_number(input, *opcode);
    if (*opcode == 'C' || *opcode == 0x8c) return take_short(input, *opcode != 'C');
    PyObject *items = *opcode == '(' && depth < MAX_DEPTH ? PyList_New(0) : NULL;
    while (items && input->next < input->end && !memchr("tld", *input->next, 3)) {
        PyObject *item = take_value(input, depth + 1);
        if (!item || PyList_Append(items, item)) Py_CLEAR(items);
        Py_XDECREF(item);
    }
    if (items && !(opcode = take(input, 1))) Py_CLEAR(items);
    if (items && *opcode != 'l')
        Py_SETREF(items, *opcode == 't' ? PyList_AsTuple(items) : as_dict(items));
    return items;
}

PyObject *load_plain(PyObject *message) {
    if (!PyBytes_CheckExact(message)) return NULL;
    const unsigned char *pickle = (unsigned char *)PyBytes_AS_STRING(message);
    Input input = {pickle, pickle + PyBytes_GET_SIZE(message)};
    if (!take(&input, 2) || pickle[0] != 0x80 || pickle[1] != 5) return NULL;
    PyObject *value = take_value(&input, 0);
    if (value && (input.end - input.next != 1 || *input.next != '.')) Py_CLEAR(value);
    if (!value) PyErr_Clear(); /* pickle will meet the same error, and have it reported */
    return value;
}
