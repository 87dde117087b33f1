/* Hides a call or an operator that takes no steps of its own, as filter.c hides an access.
 *
 * It is taken to use all that `Footprints.reach` would find, or more. Unless it is known only to read, it is
 * assumed to write all that too. Whatever is not a plain case is left to `Calls.before`.
 */
#include "core.h"

#define MAX_REACHED 64
#define MAX_NESTING 8

typedef struct {
    Use uses[MAX_REACHED];
    int count, nesting;
    bool only_reads, is_deep, sees_attributes, may_call;
    PyTypeObject *last_type;
    int last_sort;
} Reach;

static PyObject *readers, *classifier;

void describe_calls(PyObject *functions, PyObject *sort_of)
{
    Py_XSETREF(readers, Py_NewRef(functions));
    Py_XSETREF(classifier, Py_NewRef(sort_of));
}

/* -1 with an error. */
static int sort_of(PyTypeObject *type, Reach *reach)
{
    if (type == &PyList_Type || type == &PyDict_Type)
        return SORT_CONTAINER;
    if (type == &PyTuple_Type || type == &PyCFunction_Type)
        return type == &PyTuple_Type ? SORT_TUPLE : SORT_CALLER;
    if (type != reach->last_type) {
        PyObject *answer = PyObject_CallOneArg(classifier, (PyObject *)type);
        reach->last_sort = answer ? PyLong_AsLong(answer) : -1;
        reach->last_type = type;
        Py_XDECREF(answer);
    }
    return reach->last_sort;
}

static inline bool is_atom(PyObject *object)
{
    return PyLong_CheckExact(object) || PyUnicode_CheckExact(object) || PyFloat_CheckExact(object) || object == Py_None;
}

static inline bool is_python_function(PyObject *object)
{
    return PyFunction_Check(PyMethod_Check(object) ? PyMethod_GET_FUNCTION(object) : object);
}

/* Returns whether it must be left to Python. No code of the program runs meanwhile. */
static int visit(PyObject *object, Reach *reach)
{
    int sort = is_atom(object) ? SORT_UNCHANGING : sort_of(Py_TYPE(object), reach);
    bool has_only_attributes = sort == SORT_INSTANCE || sort == SORT_NAMESPACE;
    if (sort == SORT_UNCHANGING || (has_only_attributes && !reach->sees_attributes) ||
        (sort == SORT_NAMESPACE ? !is_namespace(object) : is_python_function(object)))
        return false;
    reach->may_call |= sort == SORT_CALLER;
    if (sort < 0 || sort == SORT_PROXY || sort == SORT_OPAQUE || has_buffer(object))
        return true;
    if (sort != SORT_TUPLE && sort != SORT_VIEW && sort != SORT_CALLER) {
        object = sort == SORT_NAMESPACE && PyModule_Check(object) ? PyModule_GetDict(object) : object;
        for (int index = 0; index < reach->count; index++)
            if (reach->uses[index].object == object)
                return false;
        /* An older object must be saved before it is written. */
        bool writes = sort != SORT_NAMESPACE && (!reach->only_reads || sort == SORT_ITERATOR);
        if (reach->count == MAX_REACHED || (writes && native->is_old(object)))
            return true;
        reach->uses[reach->count++] = (Use){Py_NewRef(object), writes};
    }
    if (sort == SORT_NAMESPACE || !PyObject_IS_GC(object) || (sort == SORT_CONTAINER && !reach->is_deep))
        return false;
    bool is_left = ++reach->nesting > MAX_NESTING || Py_TYPE(object)->tp_traverse(object, (visitproc)visit, reach);
    reach->nesting--;
    return is_left;
}

/* A new reference to what `after_hidden_call` takes, or NULL with an error. */
static PyObject *written_by(Site *site, const Reach *reach)
{
    PyObject *written = NULL;
    for (const Use *use = reach->uses; use < reach->uses + reach->count; use++) {
        if (use->writes && !written && !(written = Py_BuildValue("[O]", site)))
            return NULL;
        if (use->writes && PyList_Append(written, use->object) < 0)
            return Py_DECREF(written), NULL;
    }
    return written ? written : Py_NewRef(Py_None);
}

static bool visit_operands(Reach *reach, PyObject *owner, PyObject *const *args, Py_ssize_t count)
{
    bool is_left = owner && visit(owner, reach);
    for (Py_ssize_t index = 0; !is_left && index < count; index++)
        is_left = visit(args[index], reach);
    return is_left;
}

static void forget_uses(Reach *reach)
{
    while (reach->count)
        Py_DECREF(reach->uses[--reach->count].object);
}

/* What `after_call` takes if the call needs no step. Else NULL, perhaps with an error. An operator has no callable. */
PyObject *hide_call(Site *site, PyObject *callable, PyObject *receiver, PyObject *const *args, Py_ssize_t count)
{
    Reach reach;
    reach.count = reach.nesting = reach.may_call = 0;
    reach.last_type = NULL;
    bool is_python = callable && is_python_function(callable);
    bool is_unbound = callable && (Py_IS_TYPE(callable, &PyMethodDescr_Type) || PyType_CheckExact(callable));
    bool is_bound = callable && !is_python && !is_unbound;
    if ((is_bound && sort_of(Py_TYPE(callable), &reach) != SORT_CALLER) || site->name == interned[INIT])
        return NULL;
    PyObject *is_deep = !callable ? Py_True : is_unbound || PyCFunction_Check(callable) ? PyDict_GetItem(readers, callable) : NULL;
    reach.only_reads = is_deep;
    reach.is_deep = is_deep != Py_False;
    reach.sees_attributes = !is_deep || (!callable && PyUnicode_CompareWithASCIIString(site->name, "pattern") == 0);
    PyObject *owner = is_unbound ? receiver : is_bound && !is_deep ? callable : NULL;
    /* As in `Footprints.reach`, a C function's own module is no operand. */
    owner = owner && PyCFunction_Check(owner) ? PyCFunction_GET_SELF(owner) : owner;
    owner = owner && PyModule_Check(owner) ? NULL : owner;
    bool is_left = visit_operands(&reach, owner, args, count);
    if (!is_left && reach.only_reads && reach.may_call) { /* as in `list(map(log.append, items))` */
        forget_uses(&reach);
        reach.only_reads = false;
        reach.is_deep = reach.sees_attributes = true;
        is_left = visit_operands(&reach, owner, args, count);
    }
    PyObject *after = !is_left && hides_uses(site, reach.uses, reach.count) > 0 ? written_by(site, &reach) : NULL;
    forget_uses(&reach);
    return after;
}

/* It may have called back, and written after steps of other threads. `written` begins with its site. */
PyObject *after_hidden_call(PyObject *written)
{
    for (Py_ssize_t index = 1; filtering && index < PyList_GET_SIZE(written); index++)
        hide_use((Site *)PyList_GET_ITEM(written, 0), (Use){PyList_GET_ITEM(written, index), true});
    Py_RETURN_NONE;
}
