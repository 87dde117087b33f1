/* Tells the explorer of each call and operator that may use its operands without taking a step. */
#include "core.h"

atomic_bool following_calls;

static Spin lock;
static PyObject *call_observer;

void observe_calls(PyObject *callback)
{
    spin_lock(&lock);
    PyObject *old = call_observer;
    call_observer = callback == Py_None ? NULL : Py_NewRef(callback);
    SET_RELAXED(following_calls, call_observer != NULL);
    spin_unlock(&lock);
    Py_XDECREF(old);
}

static bool holds_nothing(PyObject *object)
{
    return (is_immutable(object) && !PyTuple_Check(object)) || PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object);
}

bool is_namespace(PyObject *object)
{
    if (PyType_Check(object))
        return !PyType_HasFeature((PyTypeObject *)object, Py_TPFLAGS_IMMUTABLETYPE);
    return PyModule_Check(object) || PyFunction_Check(object);
}

/* Its own steps say what it does. What `dataclass` writes only stores its arguments. */
static bool has_known_constructor(PyTypeObject *type)
{
    PyObject *init = type_lookup(type, interned[INIT]), *code = init && PyFunction_Check(init) ? PyFunction_GET_CODE(init) : NULL;
    bool is_known = code && (code_mark(code) || (PyUnicode_CompareWithASCIIString(((PyCodeObject *)code)->co_filename, "<string>") == 0 &&
                                                 PyUnicode_Compare(((PyCodeObject *)code)->co_name, interned[INIT]) == 0));
    Py_XDECREF(init);
    return is_known;
}

bool is_unknown(PyObject *callable)
{
    if (!sees_calls())
        return false;
    if (!RELAXED(watching_arrays) && PyType_Check(callable) && has_known_constructor((PyTypeObject *)callable))
        return false;
    PyObject *function = PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable) : callable;
    if (PyFunction_Check(function) && code_mark(PyFunction_GET_CODE(function)))
        return false;
    /* A stand-in calls from C, and recursion through it would use the C stack. */
    return PyCFunction_Check(function) || (PyCallable_Check(function) && python_depth() <= MAX_PYTHON_DEPTH);
}

/* C code may open a file that it is given the name of. `unseen_files.is_path` looks more closely. */
static bool may_be_given_path(PyObject *owner, PyObject *const *args, Py_ssize_t count)
{
    if (owner && (is_immutable(owner) || family_of(owner)))
        return false;
    for (PyObject *const *each = args; each < args + count; each++) {
        PyObject *method = PyType_HasFeature(Py_TYPE(*each), Py_TPFLAGS_HEAPTYPE) ? type_lookup(Py_TYPE(*each), interned[FSPATH]) : NULL;
        Py_XDECREF(method);
        if (method || (PyUnicode_CheckExact(*each) && PyUnicode_FindChar(*each, '/', 0, PY_SSIZE_T_MAX, 1) >= 0))
            return true;
    }
    return false;
}

/* Returns what `after_call` takes, or NULL with an error. Without a callable, an operator reads `args`. */
PyObject *before_call(Site *site, PyObject *callable, PyObject *receiver, PyObject *const *args, Py_ssize_t count)
{
    if (!RELAXED(following_calls) || PyThreadState_Get()->tracing)
        Py_RETURN_NONE;
    PyObject *bound = callable && PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable) : callable;
    bound = bound && PyCFunction_Check(bound) ? PyCFunction_GET_SELF(bound) : bound;
    bool may_be_c = callable && !PyFunction_Check(callable) && !PyMethod_Check(callable);
    bool is_harmless = receiver ? holds_nothing(receiver) : !bound || holds_nothing(bound);
    is_harmless = is_harmless && PyUnicode_CompareWithASCIIString(site->name, "__init__") != 0;
    for (Py_ssize_t index = 0; is_harmless && index < count; index++)
        is_harmless = holds_nothing(args[index]) && !(may_be_c && is_namespace(args[index]));
    bool has_path = may_be_c && may_be_given_path(receiver ? receiver : bound, args, count);
    if (is_harmless && !has_path)
        Py_RETURN_NONE;
    PyObject *hidden = filtering && !has_path ? hide_call(site, callable, receiver, args, count) : NULL;
    if (hidden || PyErr_Occurred())
        return hidden;
    PyObject *operands = PyTuple_New(count);
    if (!operands)
        return NULL;
    for (Py_ssize_t index = 0; index < count; index++)
        PyTuple_SET_ITEM(operands, index, Py_NewRef(args[index]));
    spin_lock(&lock);
    PyObject *callback = Py_XNewRef(call_observer);
    spin_unlock(&lock);
    PyObject *given[] = {(PyObject *)site, callable ? callable : Py_None, receiver ? receiver : Py_None, operands};
    PyObject *after = callback ? PyObject_Vectorcall(callback, given, 4, NULL) : Py_NewRef(Py_None);
    Py_XDECREF(callback);
    Py_DECREF(operands);
    return after;
}

/* Takes over both references, and passes on the call's result or error. */
PyObject *after_call(PyObject *after, PyObject *result)
{
    if (after == Py_None) {
        Py_DECREF(after);
        return result;
    }
    SAVE_ERROR;
    PyObject *done = PyList_CheckExact(after) ? after_hidden_call(after) : PyObject_CallNoArgs(after);
    Py_DECREF(after);
    if (done || !result)
        RESTORE_ERROR;
    else
        Py_CLEAR(result);
    Py_XDECREF(done);
    return result;
}

int notify_operands(Site *site, PyObject *const *operands, Py_ssize_t count)
{
    PyObject *after = before_call(site, NULL, NULL, operands, count);
    Py_XDECREF(after);
    return after ? 0 : -1;
}

/* For an attribute that C code computes, such as a stream's `closed`. */
int notify_field(Site *site, PyObject *object)
{
    PyObject *found = family_of(object) || is_numpy_array(object) || site->name == interned[DICT] ? NULL : type_lookup(Py_TYPE(object), site->name);
    bool is_in_c = found && (Py_IS_TYPE(found, &PyGetSetDescr_Type) || Py_IS_TYPE(found, &PyMemberDescr_Type));
    Py_XDECREF(found);
    return is_in_c ? notify_operands(site, &object, 1) : 0;
}

/* For truth, length, items and loops, which C code answers for a view or a C object that no table describes. */
int notify_if_in_c(Site *site, PyObject *object, bool writes)
{
    if (!RELAXED(following_calls) || is_immutable(object) || holds_nothing(object) || family_of(object) ||
        nearest_c_base(Py_TYPE(object)) == &PyBaseObject_Type)
        return 0;
    return writes ? notify(site, object, interned[SETITEM], OPAQUE_CALL) : notify_operands(site, &object, 1);
}

static bool is_of_thread_module(PyObject *object) { return strncmp(nearest_c_base(Py_TYPE(object))->tp_name, "_thread.", 8) == 0; }

/* For a type with a `__setattr__` in C, such as `decimal.Context`. A `threading.local` shares nothing. */
int notify_store_in_c(Site *site, PyObject *object)
{
    bool is_known = !RELAXED(following_calls) || !is_opaque(object) || is_of_thread_module(object);
    return is_known ? 0 : notify(site, object, interned[SETATTR], OPAQUE_CALL);
}

/* A context manager of a C extension may be a lock. */
int notify_manager(Site *site, PyObject *manager)
{
    bool is_known = nearest_c_base(Py_TYPE(manager)) == &PyBaseObject_Type || family_of(manager) || is_of_thread_module(manager);
    return is_known ? 0 : notify(site, manager, site->name, OPAQUE_CALL);
}

/* A new reference to the referent, or to the proxy if it is dead. */
PyObject *through_weak_proxy(Site *site, PyObject *object)
{
    if (notify_operands(site, &object, 1) < 0)
        return NULL;
    PyObject *referent = weak_referent(object);
    return referent ? referent : Py_NewRef(object);
}

PyObject *weak_referent(PyObject *reference)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *referent;
    return PyWeakref_GetRef(reference, &referent) > 0 ? referent : NULL;
#else
    PyObject *referent = PyWeakref_GET_OBJECT(reference);
    return referent == Py_None ? NULL : Py_NewRef(referent);
#endif
}
