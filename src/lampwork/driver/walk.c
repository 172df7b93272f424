/* The walk of walk.py, on CPython's C interface.
 *
 * An instruction calls a Python function, and that function alone defines what it means. For the commonest there is a
 * short cut here, which gives the same answer in the usual case and makes the call in every other.
 *
 * The code is a header of four words (values, guards, recipe steps, the result's register), then each instruction:
 * a word of `shortcut | is_check << 7 | operand count << 8`, the register of its function, and those of its operands.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum shortcut { CALL, ATTR, VARS, DICT_ITEM, TYPE_IS, IS, EQUALS, LENGTH, CONTAINS, LACKS, KEYS_ARE };
enum { SHORTCUT_MASK = 0x7f, IS_CHECK = 0x80, COUNT_SHIFT = 8, ON_STACK = 64 };

typedef struct {
    PyObject **values;    /* owned */
    PyObject **constants; /* one past the last, since their registers are negative */
} registers;

static inline PyObject *get(registers r, int32_t index) { return (index < 0 ? r.constants : r.values)[index]; }

/* A new reference, or NULL with an exception. */
static PyObject *call(registers r, const int32_t *instruction) {
    Py_ssize_t count = instruction[0] >> COUNT_SHIFT;
    PyObject *few[ON_STACK], **operands = count <= ON_STACK ? few : PyMem_New(PyObject *, count);
    if (!operands) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) operands[i] = get(r, instruction[2 + i]);
    PyObject *result = PyObject_Vectorcall(get(r, instruction[1]), operands, count, NULL);
    if (operands != few) PyMem_Free(operands);
    return result;
}

/* A new reference, or NULL with an exception. */
static inline PyObject *evaluate(registers r, const int32_t *instruction) {
    const int32_t *operands = instruction + 2;
    switch (instruction[0] & SHORTCUT_MASK) {
    case ATTR:
        return PyObject_GetAttr(get(r, operands[0]), get(r, operands[1]));
    case VARS: {
        PyObject *owner = get(r, operands[0]);
        if (Py_TYPE(owner)->tp_dictoffset != 0 && !PyType_Check(owner)) return PyObject_GenericGetDict(owner, NULL);
        break;
    }
    case DICT_ITEM: {
        PyObject *dict = get(r, operands[0]);
        PyObject *item = PyDict_Check(dict) ? PyDict_GetItemWithError(dict, get(r, operands[1])) : NULL;
        if (item || PyErr_Occurred()) return Py_XNewRef(item);
        break;
    }
    }
    return call(r, instruction);
}

static int has_these_very_keys(PyObject *dict, PyObject *keys) {
    if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return 0;
    PyObject *key;
    for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, NULL); i++)
        if (key != PyTuple_GET_ITEM(keys, i)) return 0;
    return 1;
}

/* 1 if the check passes, 0 if it does not, or -1 with an exception. */
static inline int passes(registers r, const int32_t *instruction) {
    int shortcut = instruction[0] & SHORTCUT_MASK;
    if (shortcut != CALL) {
        PyObject *value = get(r, instruction[2]), *operand = get(r, instruction[3]);
        switch (shortcut) {
        case TYPE_IS:
            return (PyObject *)Py_TYPE(value) == operand;
        case IS:
            return value == operand;
        case EQUALS:
            if (value == operand) return 1;
            break;
        case LENGTH:
            if (PyDict_Check(value)) return PyDict_GET_SIZE(value) == PyLong_AsSsize_t(operand);
            if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) return Py_SIZE(value) == PyLong_AsSsize_t(operand);
            break;
        case CONTAINS:
        case LACKS:
            if (PyDict_Check(value)) {
                int found = PyDict_Contains(value, operand);
                return found < 0 ? -1 : found == (shortcut == CONTAINS);
            }
            break;
        case KEYS_ARE:
            if (has_these_very_keys(value, operand)) return 1;
            break;
        }
    }
    PyObject *verdict = call(r, instruction);
    if (!verdict) return -1;
    int truth = PyObject_IsTrue(verdict);
    Py_DECREF(verdict);
    return truth;
}

/* walk(code, constants, miss, target, args, kwargs) */
static PyObject *walk(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 6 || !PyBytes_Check(arguments[0]) || !PyTuple_Check(arguments[1]))
        return PyErr_Format(PyExc_TypeError, "walk takes code, constants, miss, target, args and kwargs");
    const int32_t *header = (const int32_t *)PyBytes_AS_STRING(arguments[0]), *instruction = header + 4;
    const int32_t values = header[0], guards = header[1], end = guards + header[2];

    PyObject *few[ON_STACK], *result = NULL;
    registers r = {values <= ON_STACK ? few : PyMem_New(PyObject *, values),
                   PySequence_Fast_ITEMS(arguments[1]) + PyTuple_GET_SIZE(arguments[1])};
    if (!r.values) return PyErr_NoMemory();
    int32_t filled = 0, done = 0;
    for (; filled < 3; filled++) r.values[filled] = Py_NewRef(arguments[3 + filled]);

    for (; done < end; done++, instruction += 2 + (instruction[0] >> COUNT_SHIFT)) {
        if (instruction[0] & IS_CHECK) {
            if (passes(r, instruction) != 1) break;
        } else {
            if (!(r.values[filled] = evaluate(r, instruction))) break;
            filled++;
        }
    }

    if (done == end) {
        result = Py_NewRef(get(r, header[3]));
    } else if (done < guards && (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception))) {
        PyErr_Clear(); /* Ctrl-C is not an Exception, and goes on to the caller */
        result = Py_NewRef(arguments[2]);
    }
    while (filled > 0) Py_DECREF(r.values[--filled]);
    if (r.values != few) PyMem_Free(r.values);
    return result;
}

static PyMethodDef functions[] = {{"walk", (PyCFunction)(void (*)(void))walk, METH_FASTCALL, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "lampwork_walk", .m_methods = functions};

PyMODINIT_FUNC PyInit_lampwork_walk(void) { return PyModule_Create(&definition); }
