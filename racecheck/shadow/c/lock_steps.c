/* Takes and releases a lock that the schedule made, where steps.c can record that. The rest is left to the
 * handlers of primitives/locks.py, which say what each call does.
 */
#include "steps.h"

/* The `self` of each function is a tuple of these. */
enum { REAL, SLOW, OP, IS_FREE, FORCE_OPEN, SPECIAL, FIELDS };
#define FIELD(name) PyTuple_GET_ITEM(fields, name)

static bool is_plain(PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    return count && !names && latest_parts && *native->level == CONCURRENT && !native->is_old(args[0]);
}

/* `holder` is NULL for none. */
static int set_holder(PyObject *fields, PyObject *parts, PyObject *lock, PyObject *holder)
{
    PyObject *address = PyLong_FromVoidPtr(lock), *holding = holder ? PyTuple_Pack(3, lock, holder, FIELD(FORCE_OPEN)) : NULL;
    int status = !address || (holder && !holding) ? -1
                 : holder                         ? PyDict_SetItem(PART(HOLDINGS), address, holding)
                 : PyDict_Contains(PART(HOLDINGS), address) ? PyDict_DelItem(PART(HOLDINGS), address) : 0;
    Py_XDECREF(address);
    Py_XDECREF(holding);
    return status;
}

static bool is_mine(PyObject *parts, PyObject *lock)
{
    PyObject *holding = by_id(PART(HOLDINGS), lock);
    return holding && PyTuple_GET_ITEM(holding, 1) == current_task(parts);
}

/* The step is another if `SPECIAL` has the lock, or the code of one of the two nearest callers. */
static PyObject *acquire(PyObject *fields, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *parts = latest_parts, *code = running_code(0), *outer = running_code(1);
    int status = is_plain(args, count, names) && count == 1;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(FIELD(SPECIAL)); index++) {
        PyObject *special = PyTuple_GET_ITEM(FIELD(SPECIAL), index);
        status &= special != args[0] && special != code && special != outer;
    }
    status = status ? take_step(parts, FIELD(OP), args[0], SYNC | WRITE, code, FIELD(IS_FREE), BLOCKING | AVAILABLE) : 0;
    if (status <= 0)
        return status < 0 ? NULL : PyObject_Vectorcall(FIELD(SLOW), args, count, names);
    PyObject *taken = PyObject_CallOneArg(FIELD(REAL), args[0]);
    if (taken == Py_True && set_holder(fields, parts, args[0], current_task(parts)) < 0)
        Py_CLEAR(taken);
    return taken;
}

static PyObject *release(PyObject *fields, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *parts = latest_parts;
    int status = is_plain(args, count, names) ? take_step(parts, FIELD(OP), args[0], SYNC | WRITE, running_code(0), FIELD(IS_FREE), AVAILABLE) : 0;
    if (status < 0 || (status && set_holder(fields, parts, args[0], NULL) < 0))
        return NULL;
    return PyObject_Vectorcall(status ? FIELD(REAL) : FIELD(SLOW), args, count, names);
}

/* `SPECIAL` takes the step of an outermost release that has happened. */
static PyObject *release_reentrant(PyObject *fields, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *parts = latest_parts;
    if (!is_plain(args, count, names) || !is_mine(parts, args[0]))
        return PyErr_Occurred() ? NULL : PyObject_Vectorcall(FIELD(SLOW), args, count, names);
    PyObject *result = PyObject_Vectorcall(FIELD(REAL), args, count, NULL), *done = NULL;
    int status = result ? holds(FIELD(IS_FREE), args[0]) : -1;
    if (status > 0) {
        status = take_step(parts, FIELD(OP), args[0], SYNC | WRITE, running_code(0), PART(NEVER), 0);
        status = status > 0 ? set_holder(fields, parts, args[0], NULL) : status == 0 && (done = PyObject_CallOneArg(FIELD(SPECIAL), args[0])) ? 0 : -1;
    }
    Py_XDECREF(done);
    if (status < 0)
        Py_CLEAR(result);
    return result;
}

/* Each choice of a thread asks this for every thread that waits for a lock. */
static PyObject *is_free(PyObject *test_and_ids, PyObject *lock)
{
    PyObject *ids = PyTuple_GET_ITEM(test_and_ids, 1);
    int is_held = holds(PyTuple_GET_ITEM(test_and_ids, 0), lock);
    if (!is_held && PySet_GET_SIZE(ids)) {
        PyObject *address = PyLong_FromVoidPtr(lock);
        is_held = address ? PySet_Contains(ids, address) : -1;
        Py_XDECREF(address);
    }
    return is_held < 0 ? NULL : PyBool_FromLong(!is_held);
}

PyObject *new_free_test(PyObject *test_and_ids)
{
    static PyMethodDef method = {"is_free", is_free, METH_O};
    return PyCFunction_New(&method, test_and_ids);
}

PyObject *new_lock_step(const char *action, PyObject *fields)
{
#define ACTION(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL | METH_KEYWORDS}
    static PyMethodDef methods[] = {ACTION(acquire), ACTION(release), ACTION(release_reentrant)};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(methods); index++)
        if (strcmp(action, methods[index].ml_name) == 0 && PyTuple_GET_SIZE(fields) == FIELDS)
            return find_native() < 0 ? NULL : PyCFunction_New(&methods[index], fields);
    return PyErr_Format(PyExc_ValueError, "no such lock step: %s", action);
}
