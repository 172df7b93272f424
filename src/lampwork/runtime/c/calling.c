/* The two steps of a call that are slow in Python: reading the addresses of tensors, and entering a program. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

/* What `configure` was told about torch. It is set once, before the first use of the other functions. */
static int32_t (*address_of)(void *tensor, void **address);
static Py_ssize_t tensor_offset;
static PyObject *tensor_type, *parameter_type;

/* configure(address_of, tensor_offset, tensor_type, parameter_type) */
static PyObject *configure(PyObject *module, PyObject *arguments) {
    unsigned long long function;
    if (!PyArg_ParseTuple(arguments, "KnOO", &function, &tensor_offset, &tensor_type, &parameter_type)) return NULL;
    address_of = (int32_t (*)(void *, void **))(uintptr_t)function;
    Py_INCREF(tensor_type);
    Py_INCREF(parameter_type);
    Py_RETURN_NONE;
}

/* gather(slots, first, tensors): writes the address of each of a tuple of tensors, from the slot `first` on.
 * Returns False if any is of a subclass or has no memory, which is for the caller to look into. */
static PyObject *gather(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(arguments[2])) Py_RETURN_FALSE;
    Py_ssize_t first = PyLong_AsSsize_t(arguments[1]), tensors = PyTuple_GET_SIZE(arguments[2]), done = 0;
    Py_buffer slots;
    if (PyErr_Occurred() || PyObject_GetBuffer(arguments[0], &slots, PyBUF_WRITABLE) < 0) return NULL;
    if (first >= 0 && first + tensors <= slots.len / (Py_ssize_t)sizeof(void *)) {
        for (void **slot = (void **)slots.buf + first; done < tensors; done++, slot++) {
            PyObject *tensor = PyTuple_GET_ITEM(arguments[2], done), *type = (PyObject *)Py_TYPE(tensor);
            if (type != parameter_type && type != tensor_type) break;
            if (address_of((char *)tensor + tensor_offset, slot) != 0 || !*slot) break;
        }
    }
    PyBuffer_Release(&slots);
    return PyBool_FromLong(done == tensors);
}

/* enter(function, host, context, slots, threads): calls one of a program's entry points without the GIL. */
static PyObject *enter(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 5) return PyErr_Format(PyExc_TypeError, "enter takes a function, host, context, slots and threads");
    int (*run)(void *, void *, void *, int) = (int (*)(void *, void *, void *, int))PyLong_AsVoidPtr(arguments[0]);
    void *host = PyLong_AsVoidPtr(arguments[1]), *slots = PyLong_AsVoidPtr(arguments[3]);
    int threads = (int)PyLong_AsLong(arguments[4]), status;
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = run(host, arguments[2], slots, threads);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(status);
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"gather", (PyCFunction)(void (*)(void))gather, METH_FASTCALL, NULL},
    {"enter", (PyCFunction)(void (*)(void))enter, METH_FASTCALL, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "lampwork_calling", .m_methods = functions};

PyMODINIT_FUNC PyInit_lampwork_calling(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
