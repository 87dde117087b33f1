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
    bool only_reads, is_deep, sees_attributes;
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
    if (type == &PyList_Type || type == &PyDict_Type || type == &PyTuple_Type)
        return type == &PyTuple_Type ? SORT_TUPLE : SORT_CONTAINER;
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

/* Returns whether it must be left to Python. No code of the program runs meanwhile. */
static int visit(PyObject *object, Reach *reach)
{
    int sort = is_atom(object) ? SORT_UNCHANGING : sort_of(Py_TYPE(object), reach);
    if (sort == SORT_UNCHANGING || (sort == SORT_INSTANCE && !reach->sees_attributes))
        return false;
    if (sort < 0 || sort == SORT_CALLER || sort == SORT_PROXY || sort == SORT_OPAQUE || has_buffer(object))
        return true;
    if (sort != SORT_TUPLE && sort != SORT_VIEW) {
        for (int index = 0; index < reach->count; index++)
            if (reach->uses[index].object == object)
                return false;
        /* An older object must be saved before it is written. */
        bool writes = !reach->only_reads || sort == SORT_ITERATOR;
        if (reach->count == MAX_REACHED || (writes && native->is_old(object)))
            return true;
        reach->uses[reach->count++] = (Use){Py_NewRef(object), writes};
    }
    if (!PyObject_IS_GC(object) || (sort == SORT_CONTAINER && !reach->is_deep))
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

/* What `after_call` takes if the call needs no step. Else NULL, perhaps with an error. An operator has no callable. */
PyObject *hide_call(Site *site, PyObject *callable, PyObject *receiver, PyObject *const *args, Py_ssize_t count)
{
    PyObject *function = callable && PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable) : callable;
    bool is_python = function && PyFunction_Check(function);
    bool is_in_c = callable && (PyCFunction_Check(callable) || Py_IS_TYPE(callable, &PyMethodDescr_Type) || PyType_CheckExact(callable));
    PyObject *is_deep = !callable ? Py_True : is_in_c ? PyDict_GetItem(readers, callable) : NULL;
    if ((callable && !is_python && !is_in_c) || site->name == interned[INIT])
        return NULL;
    Reach reach;
    reach.count = reach.nesting = 0;
    reach.last_type = NULL;
    reach.only_reads = is_deep;
    reach.is_deep = is_deep != Py_False;
    reach.sees_attributes = !is_deep || (!callable && PyUnicode_CompareWithASCIIString(site->name, "pattern") == 0);
    PyObject *owner = callable && PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : receiver;
    bool is_left = !is_python && owner && visit(owner, &reach);
    for (Py_ssize_t index = 0; !is_left && index < count; index++)
        is_left = visit(args[index], &reach);
    PyObject *after = !is_left && hides_uses(site, reach.uses, reach.count) > 0 ? written_by(site, &reach) : NULL;
    while (reach.count)
        Py_DECREF(reach.uses[--reach.count].object);
    return after;
}

/* It may have called back, and written after steps of other threads. `written` begins with its site. */
void after_hidden_call(PyObject *written)
{
    for (Py_ssize_t index = 1; filtering && index < PyList_GET_SIZE(written); index++)
        hide_use((Site *)PyList_GET_ITEM(written, 0), (Use){PyList_GET_ITEM(written, index), true});
}
