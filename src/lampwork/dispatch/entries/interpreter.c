/* The interpreter of interpreter.py, on CPython's C interface.
 *
 * An instruction calls a Python function, and that function alone defines what it means. Two things make this quick:
 *
 * Short cuts. For the commonest instructions there is one that gives the same answer in the usual case, and makes the
 * call in every other.
 *
 * Witnesses. Most guards look at a model that has not changed since the last call, and each follows a pointer that the
 * one before has just loaded. So a run that passes may note the words of memory that decided it, such as the version
 * of each dict. While those are the same, only the remaining instructions are run.
 *
 * It needs no GIL. Only witnesses change a program after it is loaded, and no free-threaded Python has them. Nothing
 * is borrowed from an object that another thread could change.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Later versions of Python do not keep the version of a dict up to date. */
#define HAS_WITNESSES (PY_VERSION_HEX < 0x030d0000 && SIZEOF_VOID_P == 8)

#if PY_VERSION_HEX < 0x030d0000
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }

static inline int PyDict_GetItemRef(PyObject *dict, PyObject *key, PyObject **item) {
    *item = Py_XNewRef(PyDict_GetItemWithError(dict, key));
    return *item ? 1 : PyErr_Occurred() ? -1 : 0;
}
#endif

enum shortcut {
    CALL, ATTR, TRACED_ATTR, VARS, TYPE, ITEM, DICT_ITEM, CLASS_ITEM,                  /* reads */
    TYPE_IS, IS, EQUALS, LENGTH, CONTAINS, LACKS, KEYS_ARE, HAS_ATTR, TRACED_HAS_ATTR, /* checks */
    NAMES_HOLD /* a check that reads nothing but its operands, which are any number of dicts and classes */
};
enum { CHECK = -1, ARGUMENTS = 3, ON_STACK = 64, MOST_RESTLESS = 8 };

typedef struct {
    int32_t shortcut, count, function;
    int32_t result; /* a register, or CHECK */
    int32_t operands[];
} instruction;

typedef struct {
    int32_t values, guards, steps, result; /* `steps` counts the guards too; the instructions follow */
} header;

typedef struct {
    PyObject **values;
    PyObject **constants; /* one past the last, since their registers are negative */
} registers;

typedef struct { const void *address; uint64_t word; } witness;
typedef struct { int32_t index; PyObject *value; } known_value;

/* What to run. It owns no Python object: a witness is only read after those that prove its object alive. */
typedef struct {
    Py_ssize_t users, uses;
    PyObject *anchor; /* the module or function that was called */
    bool is_method;
    int32_t witness_count, known_count, guard_count, step_count;
    witness *witnesses;
    known_value *known;
    const instruction **steps;
} plan;

typedef struct {
    header *code;
    plan *whole, *abridged;
    uint32_t whole_runs; /* since the abridged plan was last of use */
    /* Words that change between any two calls, as the version of a script's globals does, are no witnesses. */
    const void *suspect, *restless[MOST_RESTLESS];
    uint32_t restless_count;
} program;

static inline PyObject *get(registers r, int32_t index) { return (index < 0 ? r.constants : r.values)[index]; }

static inline uint64_t word_at(const void *address) {
    uint64_t word;
    memcpy(&word, address, sizeof word);
    return word;
}

static inline PyObject *anchor_of(PyObject *target) {
    return PyMethod_Check(target) ? PyMethod_GET_SELF(target) : target;
}

static plan *new_plan(const header *code) {
    plan *made = PyMem_Calloc(1, sizeof(plan) + code->steps * sizeof(instruction *));
    if (made) *made = (plan){.users = 1, .steps = (const instruction **)(made + 1)};
    return made;
}

static void release(plan *used) {
    if (!used || --used->users) return;
    PyMem_Free(used->witnesses);
    PyMem_Free(used->known);
    PyMem_Free(used);
}

/* ---- Instructions ---- */

/* A new reference, or NULL with an exception. */
static PyObject *call(registers r, const instruction *step) {
    PyObject *few[ON_STACK], **operands = step->count <= ON_STACK ? few : PyMem_New(PyObject *, step->count);
    if (!operands) return PyErr_NoMemory();
    for (int32_t i = 0; i < step->count; i++) operands[i] = get(r, step->operands[i]);
    PyObject *result = PyObject_Vectorcall(get(r, step->function), operands, step->count, NULL);
    if (operands != few) PyMem_Free(operands);
    return result;
}

/* A new reference, or NULL with an exception. */
static inline PyObject *evaluate(registers r, const instruction *step) {
    if (step->shortcut == CALL) return call(r, step);
    PyObject *owner = get(r, step->operands[0]), *key = get(r, step->operands[step->count - 1]), *dict = owner;
    switch (step->shortcut) {
    case ATTR:
    case TRACED_ATTR:
        return PyObject_GetAttr(owner, key);
    case TYPE:
        return Py_NewRef(Py_TYPE(owner));
    case ITEM:
        return PyObject_GetItem(owner, key);
    case VARS:
        if (Py_TYPE(owner)->tp_dictoffset != 0 && !PyType_Check(owner)) return PyObject_GenericGetDict(owner, NULL);
        break;
    case CLASS_ITEM:
        dict = PyType_Check(owner) ? ((PyTypeObject *)owner)->tp_dict : NULL;
        /* fall through */
    case DICT_ITEM: {
        PyObject *item;
        if (dict && PyDict_Check(dict) && PyDict_GetItemRef(dict, key, &item) != 0) return item;
    }
    }
    return call(r, step);
}

static bool has_these_very_keys(PyObject *dict, PyObject *keys) {
    if (!PyDict_Check(dict)) return false;
    bool same;
    Py_BEGIN_CRITICAL_SECTION(dict);
    same = PyDict_GET_SIZE(dict) == PyTuple_GET_SIZE(keys);
    PyObject *key;
    for (Py_ssize_t position = 0, i = 0; same && PyDict_Next(dict, &position, &key, NULL); i++)
        same = key == PyTuple_GET_ITEM(keys, i);
    Py_END_CRITICAL_SECTION();
    return same;
}

/* 1 if the check passes, 0 if it does not, or -1 with an exception. */
static inline int passes(registers r, const instruction *step) {
    if (step->shortcut != CALL && step->shortcut != NAMES_HOLD) {
        PyObject *value = get(r, step->operands[0]), *operand = get(r, step->operands[1]);
        switch (step->shortcut) {
        case TYPE_IS:
            return (PyObject *)Py_TYPE(value) == operand;
        case IS:
            return value == operand;
        case EQUALS:
            if (value == operand) return 1;
            break;
        case LENGTH:
            if (PyDict_Check(value)) return PyDict_GET_SIZE(value) == PyLong_AsSsize_t(operand);
            if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
                return PySequence_Fast_GET_SIZE(value) == PyLong_AsSsize_t(operand);
            break;
        case CONTAINS:
        case LACKS:
            if (PyDict_Check(value)) {
                int found = PyDict_Contains(value, operand);
                return found < 0 ? -1 : found == (step->shortcut == CONTAINS);
            }
            break;
        case KEYS_ARE:
            if (has_these_very_keys(value, operand)) return 1;
        }
    }
    PyObject *verdict = call(r, step);
    if (!verdict) return -1;
    int truth = PyObject_IsTrue(verdict);
    Py_DECREF(verdict);
    return truth;
}

/* ---- Witnesses ---- */

/* What the witnesses so far prove of a register. An object that has died may have left its address to another. */
enum proof { SAME_ADDRESS = 1, SAME_OBJECT = 2, SAME_TYPE = 4, SAME_ITEMS = 8, KNOWN = 16 };
enum { MOST_WITNESSES = 6 /* for one operand */ };

typedef struct {
    program *owner;
    plan *made;
    uint8_t *proofs;
} recorder;

#if HAS_WITNESSES
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static bool watch(recorder *rec, const void *address) {
    for (int i = 0; i < MOST_RESTLESS; i++)
        if (address == rec->owner->restless[i]) return false;
    rec->made->witnesses[rec->made->witness_count++] = (witness){address, word_at(address)};
    return true;
}

static bool watch_type_of(recorder *rec, PyObject *value, uint8_t *proof) {
    bool cannot_change = *proof & SAME_OBJECT && PyDict_CheckExact(value);
    if (!(*proof & SAME_TYPE || cannot_change || watch(rec, &value->ob_type))) return false;
    *proof |= SAME_TYPE;
    return true;
}

/* No two dicts ever have the same version. */
static bool watch_items(recorder *rec, PyObject *dict, uint8_t *proof) {
    if (*proof & SAME_ITEMS) return true;
    if (!PyDict_Check(dict) || !(*proof & SAME_OBJECT || watch_type_of(rec, dict, proof))) return false;
    if (!watch(rec, &((PyDictObject *)dict)->ma_version_tag)) return false;
    *proof |= SAME_ITEMS;
    return true;
}

/* Its version covers its attributes and those of its bases. */
static bool watch_class(recorder *rec, PyTypeObject *class) {
    return PyType_HasFeature(class, Py_TPFLAGS_VALID_VERSION_TAG) && watch(rec, &class->tp_flags) &&
           watch(rec, &class->tp_version_tag);
}

static PyObject *watch_vars(recorder *rec, PyObject *owner, uint8_t *proof) {
    PyObject **slot = PyType_Check(owner) || Py_TYPE(owner)->tp_itemsize ? NULL : _PyObject_GetDictPtr(owner);
    return slot && *slot && watch_type_of(rec, owner, proof) && watch(rec, slot) ? *slot : NULL;
}

/* Where one of CPython's own objects keeps an attribute. */
static void *slot_of(PyObject *owner, PyObject *name) {
#define SLOT(applies, text, kind, field) \
    if (applies(owner) && PyUnicode_CompareWithASCIIString(name, text) == 0) return &((kind *)owner)->field
    SLOT(PyFunction_Check, "__code__", PyFunctionObject, func_code);
    SLOT(PyFunction_Check, "__closure__", PyFunctionObject, func_closure);
    SLOT(PyFunction_Check, "__defaults__", PyFunctionObject, func_defaults);
    SLOT(PyCell_Check, "cell_contents", PyCellObject, ob_ref);
    SLOT(PyType_CheckExact, "__mro__", PyTypeObject, tp_mro);
#undef SLOT
    return NULL;
}

/* Whether `getattr(class, name)` gives what the class holds, which is `found` or nothing, and goes on doing so. */
static bool watch_class_attribute(recorder *rec, PyObject *class, PyObject *name, PyObject *found, uint8_t *proof) {
    if (!PyType_Check(class) || Py_TYPE(class)->tp_getattro != PyType_Type.tp_getattro) return false;
    PyObject *of_metaclass = _PyType_Lookup(Py_TYPE(class), name);
    if (of_metaclass && (!found || Py_TYPE(of_metaclass)->tp_descr_set)) return false;
    if (found && Py_TYPE(found)->tp_descr_get && !PyFunction_Check(found)) return false;
    return _PyType_Lookup((PyTypeObject *)class, name) == found && watch_type_of(rec, class, proof) &&
           watch_class(rec, Py_TYPE(class)) && watch_class(rec, (PyTypeObject *)class);
}

static bool watch_namespaces(recorder *rec, registers r, const instruction *step) {
    for (int32_t i = 0; i < step->count; i++) {
        PyObject *space = get(r, step->operands[i]);
        uint8_t proof = SAME_ADDRESS | SAME_OBJECT;
        if (!PyType_Check(space)) {
            if (!watch_items(rec, space, &proof)) return false;
            continue;
        }
        /* A class is given its version by the first lookup in it. */
        PyObject *name = PyUnicode_InternFromString("__doc__");
        if (name) _PyType_Lookup((PyTypeObject *)space, name);
        else PyErr_Clear();
        Py_XDECREF(name);
        if (!watch_class(rec, (PyTypeObject *)space)) return false;
    }
    return true;
}

/* Adds the witnesses of an instruction that has just passed or given `result`. Returns what they prove of its result,
 * or 0 if it has to be run every time. `proof` is about its first operand. */
static uint8_t settle(recorder *rec, registers r, const instruction *step, PyObject *result, uint8_t *proof) {
    if (step->shortcut == NAMES_HOLD) return watch_namespaces(rec, r, step);
    PyObject *value = get(r, step->operands[0]), *operand = get(r, step->operands[step->count > 1]), *dict;
    bool by_constant = step->count == 1 || step->operands[1] < 0;
    if (!by_constant && step->shortcut != IS) return 0;
    switch (step->shortcut) {
    case IS:
        return SAME_ADDRESS;
    case EQUALS:
        return value == operand;
    case TYPE:
    case TYPE_IS:
        return watch_type_of(rec, value, proof);
    case VARS:
        return watch_vars(rec, value, proof) == result;
    case DICT_ITEM:
        return watch_items(rec, value, proof) ? SAME_ADDRESS | SAME_OBJECT : 0;
    case CLASS_ITEM:
        return PyType_Check(value) && watch_type_of(rec, value, proof) && watch_class(rec, (PyTypeObject *)value);
    case LENGTH:
        if (PyTuple_CheckExact(value) || PyList_CheckExact(value))
            return watch_type_of(rec, value, proof) && watch(rec, &((PyVarObject *)value)->ob_size);
        /* fall through */
    case CONTAINS:
    case LACKS:
    case KEYS_ARE:
        return watch_items(rec, value, proof);
    case ITEM: {
        Py_ssize_t index = PyTuple_CheckExact(value) && PyLong_CheckExact(operand) ? PyLong_AsSsize_t(operand) : -1;
        return index >= 0 && watch_type_of(rec, value, proof) && watch(rec, &((PyVarObject *)value)->ob_size) &&
               watch(rec, &PyTuple_GET_ITEM(value, index));
    }
    case ATTR: {
        void *slot = slot_of(value, operand);
        if (slot) return watch_type_of(rec, value, proof) && watch(rec, slot);
        return watch_class_attribute(rec, value, operand, result, proof);
    }
    case HAS_ATTR:
        return get(r, step->operands[2]) == Py_False && watch_class_attribute(rec, value, operand, NULL, proof);
    case TRACED_ATTR:
    case TRACED_HAS_ATTR: {
        /* Other guards cover what the class's `__getattribute__` reads, except for the object and its class. */
        uint8_t same_dict = 0;
        if (!(dict = watch_vars(rec, value, proof)) || !watch_items(rec, dict, &same_dict)) return 0;
        bool lasts = !result || result == Py_None || PyBool_Check(result) || result == PyDict_GetItem(dict, operand);
        return lasts && watch_class(rec, Py_TYPE(value));
    }
    }
    return 0;
}

#else
static uint8_t settle(recorder *rec, registers r, const instruction *step, PyObject *result, uint8_t *proof) {
    return 0;
}
#endif

/* The abridged plan has to run this step, and so to know the settled values that it takes. */
static void keep_value(recorder *rec, registers r, int32_t index) {
    if (index < ARGUMENTS || !(rec->proofs[index] & SAME_ADDRESS) || rec->proofs[index] & KNOWN) return;
    rec->proofs[index] |= KNOWN;
    rec->made->known[rec->made->known_count++] = (known_value){index, r.values[index]};
}

static void keep_step(recorder *rec, registers r, const instruction *step) {
    rec->made->steps[rec->made->step_count++] = step;
    for (int32_t i = 0; i < step->count; i++) keep_value(rec, r, step->operands[i]);
}

static void record(recorder *rec, registers r, const instruction *step, PyObject *result) {
    bool can_settle = step->shortcut != CALL;
    for (int32_t i = 0; i < step->count; i++) can_settle &= step->operands[i] < 0 || rec->proofs[step->operands[i]];

    uint8_t proof = 0;
    if (can_settle) {
        /* An attempt that fails leaves its witnesses, which does no harm. */
        uint8_t of_constant = SAME_ADDRESS | SAME_OBJECT;
        proof = settle(rec, r, step, result, step->operands[0] < 0 ? &of_constant : &rec->proofs[step->operands[0]]);
    } else if (step->shortcut == ATTR && step->operands[0] == 0 && rec->made->is_method) {
        /* A bound method is new at each call, but its object is the plan's anchor. */
        proof = PyUnicode_CompareWithASCIIString(get(r, step->operands[1]), "__self__") == 0;
    }
    if (!proof) keep_step(rec, r, step);
    if (result) rec->proofs[step->result] = proof;
}

static bool start_recording(recorder *rec, PyObject *target) {
    const header *code = rec->owner->code;
    plan *made = rec->made = new_plan(code);
    rec->proofs = PyMem_Calloc(code->values, 1);
    if (!made || !rec->proofs) return false;
    size_t operands = 1;
    for (int32_t i = 0; i < code->guards; i++) {
        const instruction *step = rec->owner->whole->steps[i];
        operands += step->shortcut == NAMES_HOLD ? step->count : 1;
    }
    made->witnesses = PyMem_New(witness, MOST_WITNESSES * operands);
    made->known = PyMem_New(known_value, code->values);
    made->anchor = anchor_of(target);
    made->is_method = PyMethod_Check(target);
    rec->proofs[0] = made->is_method ? 0 : SAME_ADDRESS;
    return made->witnesses && made->known;
}

static void finish_recording(recorder *rec, registers r) {
    program *owner = rec->owner;
    rec->made->guard_count = rec->made->step_count;
    for (int32_t i = owner->code->guards; i < owner->code->steps; i++) keep_step(rec, r, owner->whole->steps[i]);
    keep_value(rec, r, owner->code->result);
    release(owner->abridged);
    owner->abridged = rec->made;
    rec->made = NULL;
}

/* Runs no Python code, so nothing can change between the first witness and the last. */
static bool still_applies(program *owner, PyObject *target) {
    plan *abridged = owner->abridged;
    if (!abridged || abridged->anchor != anchor_of(target) || abridged->is_method != PyMethod_Check(target))
        return false;
    for (const witness *one = abridged->witnesses, *end = one + abridged->witness_count; one < end; one++) {
        if (word_at(one->address) == one->word) continue;
        if (!abridged->uses && one->address == owner->suspect) {
            owner->restless[owner->restless_count++ % MOST_RESTLESS] = one->address;
            owner->whole_runs = 0;
        }
        owner->suspect = abridged->uses ? NULL : one->address;
        owner->abridged = NULL;
        release(abridged);
        return false;
    }
    abridged->uses++;
    owner->whole_runs = 0;
    return true;
}

/* ---- Running an entry ---- */

/* Runs steps until one fails, and returns whether none did. `owned` gains the values that they make. */
static inline bool run(registers r, const instruction **steps, int32_t count, PyObject ***owned, recorder *rec) {
    for (int32_t i = 0; i < count; i++) {
        const instruction *step = steps[i];
        PyObject *result = NULL;
        if (step->result == CHECK) {
            if (passes(r, step) != 1) return false;
        } else {
            if (!(result = evaluate(r, step))) return false;
            *(*owned)++ = r.values[step->result] = result;
        }
        if (rec) record(rec, r, step, result);
    }
    return true;
}

/* run_entry(program, constants, miss, target, args, kwargs) */
static PyObject *run_entry(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    program *owner = count == 6 && PyTuple_Check(arguments[1]) ? PyCapsule_GetPointer(arguments[0], NULL) : NULL;
    if (!owner) return PyErr_Format(PyExc_TypeError, "run takes a program, constants, miss, target, args and kwargs");
    PyObject *constants = arguments[1], *miss = arguments[2], *target = arguments[3], *result = NULL;

    const int32_t values = owner->code->values;
    PyObject *few[2 * ON_STACK], **memory = values <= ON_STACK ? few : PyMem_New(PyObject *, 2 * (size_t)values);
    if (!memory) return PyErr_NoMemory();
    registers r = {memory, PySequence_Fast_ITEMS(constants) + PyTuple_GET_SIZE(constants)};
    PyObject **owned = memory + values;
    memcpy(r.values, arguments + 3, ARGUMENTS * sizeof(PyObject *));

    plan *chosen = still_applies(owner, target) ? owner->abridged : owner->whole;
    if (HAS_WITNESSES) chosen->users++; /* another thread may replace it while this one is in Python code */
    for (const known_value *one = chosen->known; one < chosen->known + chosen->known_count; one++)
        *owned++ = r.values[one->index] = Py_NewRef(one->value);

    /* Record at the 2nd, 4th, 8th... whole run in a row, so that it costs little where it does not help. */
    recorder rec = {owner};
    uint32_t runs = chosen == owner->whole ? owner->whole_runs + 1 : 0;
    bool recording = HAS_WITNESSES && runs > 1 && !(runs & (runs - 1)) && start_recording(&rec, target);

    if (run(r, chosen->steps, chosen->guard_count, &owned, recording ? &rec : NULL)) {
        if (HAS_WITNESSES) owner->whole_runs = runs;
        if (recording) finish_recording(&rec, r);
        if (run(r, chosen->steps + chosen->guard_count, chosen->step_count - chosen->guard_count, &owned, NULL))
            result = Py_NewRef(get(r, owner->code->result));
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) { /* Ctrl-C is not an Exception */
        PyErr_Clear();
        result = Py_NewRef(miss);
    }

    while (owned > memory + values) Py_DECREF(*--owned);
    if (memory != few) PyMem_Free(memory);
    PyMem_Free(rec.proofs);
    release(rec.made);
    if (HAS_WITNESSES) release(chosen);
    return result;
}

static void free_program(program *owner) {
    release(owner->whole);
    release(owner->abridged);
    PyMem_Free(owner);
}

static void free_capsule(PyObject *capsule) { free_program(PyCapsule_GetPointer(capsule, NULL)); }

/* load(code): the program that these bytes spell. */
static PyObject *load(PyObject *module, PyObject *code) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(code, &bytes, &size) < 0) return NULL;
    program *made = PyMem_Calloc(1, sizeof(program) + size);
    if (!made) return PyErr_NoMemory();
    made->code = memcpy(made + 1, bytes, size);
    made->whole = new_plan(made->code);
    PyObject *capsule = made->whole ? PyCapsule_New(made, NULL, free_capsule) : PyErr_NoMemory();
    if (!capsule) {
        free_program(made);
        return NULL;
    }
    const instruction *step = (const instruction *)(made->code + 1);
    for (; made->whole->step_count < made->code->steps; step = (const instruction *)(step->operands + step->count))
        made->whole->steps[made->whole->step_count++] = step;
    made->whole->guard_count = made->code->guards;
    return capsule;
}

/* guards_left(program): how many guards the next run runs if nothing has changed. */
static PyObject *guards_left(PyObject *module, PyObject *capsule) {
    program *owner = PyCapsule_GetPointer(capsule, NULL);
    return owner ? PyLong_FromLong((owner->abridged ? owner->abridged : owner->whole)->guard_count) : NULL;
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)(void (*)(void))run_entry, METH_FASTCALL, NULL},
    {"load", load, METH_O, NULL},
    {"guards_left", guards_left, METH_O, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "lampwork_interpreter", .m_methods = functions};

PyMODINIT_FUNC PyInit_lampwork_interpreter(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
