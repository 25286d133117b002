#include "../exec/actor_lock.h"

#include <pthread.h>

PyObject *RingClosed, *ResultTableFull;

static PyObject *before_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    leases_before_fork();
    Py_RETURN_NONE;
}

static PyObject *after_fork_in_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    leases_after_fork(false);
    Py_RETURN_NONE;
}

static PyObject *after_fork_in_child(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    main_thread = PyThread_get_thread_ident();
    leases_after_fork(true);
    arenas_drop_after_fork();
    notifiers_drop_after_fork();
    descriptors_drop_after_fork();
    executors_detach_after_fork();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"create_arena", create_arena, METH_VARARGS, NULL},
    {"wait", METHOD(wait_for_any), METH_FASTCALL, NULL},
    {"sleep", sleep_for_any, METH_O, NULL},
    {"linger", METHOD(linger), METH_FASTCALL, NULL},
    {"fail_step", METHOD(fail_step), METH_O, NULL},
    {"lends_actor", METHOD(lends_actor), METH_NOARGS, NULL},
    {"call_lending_actor", METHOD(call_lending_actor), METH_O, NULL},
    {"arm", arm, METH_O, NULL},
    {"dump_plain", dump_plain, METH_O, NULL},
    {"unfetched_finalizer", unfetched_finalizer, METH_O, NULL},
    {"reading", reading, METH_VARARGS, NULL},
    {"writing", writing, METH_VARARGS, NULL},
    {"calling", calling, METH_VARARGS, NULL},
    {"taking", taking, METH_VARARGS, NULL},
    {"putting", putting, METH_VARARGS, NULL},
    {"span_of", span_of, METH_O, NULL},
    {"span_at", METHOD(span_at), METH_FASTCALL, NULL},
    {"copy_to", METHOD(copy_to), METH_FASTCALL, NULL},
    {"copy_parts", METHOD(copy_parts), METH_VARARGS, NULL},
    {"copy_arrays", copy_arrays, METH_O, NULL},
    {"native_reducer", native_reducer, METH_O, NULL},
    {"memfd_create", call_memfd_create, METH_VARARGS, NULL},
    {"pidfd_open", call_pidfd_open, METH_VARARGS, NULL},
    {"before_fork", before_fork, METH_NOARGS, NULL},
    {"after_fork_in_parent", after_fork_in_parent, METH_NOARGS, NULL},
    {"after_fork_in_child", after_fork_in_child, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "tensorwire.channels._native._core",
    .m_size = -1,
    .m_methods = functions,
};

static int find_main_thread(void) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    return PyErr_Occurred() ? -1 : 0;
}

static int populate(PyObject *module) {
    if (pthread_atfork(NULL, NULL, arenas_count_fork)) return PyErr_NoMemory(), -1;
    PyTypeObject *types[] = {
        &Latencies_Type,    &ThreadUsage_Type, &FastPath_Type,   &Window_Type,
        &Call_Type,         &CallQueue_Type,   &CallList_Type,   &Rounds_Type,
        &Arena_Type,        &Notifier_Type,    &Entry_Type,      &Latch_Type,
        &Lease_Type,        &ResultTable_Type, &RingReader_Type, &RingWriter_Type,
        &Subscription_Type, &Span_Type,        &Descriptor_Type, &PreparedMessage_Type,
        &Executor_Type,     &Action_Type,      &ActorLock_Type,  &Mailbox_Type,
        &Activation_Type,   &Condition_Type,   &ExecutionBase_Type};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i])) return -1;
    RingClosed = PyErr_NewException("tensorwire.channels._native._core.RingClosed", NULL, NULL);
    if (PyModule_AddObjectRef(module, "RingClosed", RingClosed)) return -1;
    ResultTableFull =
        PyErr_NewException("tensorwire.channels._native._core.ResultTableFull", NULL, NULL);
    return PyModule_AddObjectRef(module, "ResultTableFull", ResultTableFull) ||
           PyModule_AddIntConstant(module, "OPEN", TW_OPEN) ||
           PyModule_AddIntConstant(module, "CLOSED", TW_CLOSED) ||
           PyModule_AddIntConstant(module, "BROKEN", TW_BROKEN) ||
           PyModule_AddIntConstant(module, "INLINE_BYTES", TW_INLINE_BYTES) ||
           PyModule_AddIntMacro(module, LEASE_MIN_BYTES) || mailbox_add_constants(module) ||
           find_main_thread();
}

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && populate(module)) Py_CLEAR(module);
    return module;
}
