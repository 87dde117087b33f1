/* Looks a name up in a class without the program noticing.
 *
 * The interpreter's lookup calls `__eq__` on a key that is no string, which a class's dict may hold.
 */
#define Py_BUILD_CORE_MODULE
#include "core.h"
#include <internal/pycore_dict.h>

#if PY_VERSION_HEX < 0x030C0000
#define PyType_GetDict(type) Py_XNewRef((type)->tp_dict)
#endif

atomic_uint ordinary_versions[ORDINARY_VERSIONS];
PyObject *interned[NAMES];

int lookups_init(void)
{
    static const char *const names[NAMES] = {
        "__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__bool__", "__iter__", "__missing__",
        "__iadd__", "__ior__", "__setattr__", "tzinfo", "__name__", "__dict__", "item", "obj", "base", "_b_base_", "nin",
        "__init__", "maxsize", "queue", "mutex", "put", "_put", "_get", "__fspath__",
    };
    for (int index = 0; index < NAMES; index++)
        if (!(interned[index] = PyUnicode_InternFromString(names[index])))
            return -1;
    return 0;
}

PyObject *dict_lookup(PyObject *dict, PyObject *name)
{
    PyObject *found = NULL;
    if (dict)
        WITH_LOCKED(dict, found = Py_XNewRef(PyDict_GetItem(dict, name)));
    return found;
}

static bool holds_odd_keys(PyObject *dict)
{
    PyObject *key, *value;
    if (DK_IS_UNICODE(((PyDictObject *)dict)->ma_keys))
        return false;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);)
        if (!PyUnicode_CheckExact(key))
            return true;
    return false;
}

Py_NO_INLINE bool find_odd_keys(PyTypeObject *type)
{
    unsigned int version = type->tp_version_tag;
    PyObject *bases = Py_XNewRef(type->tp_mro);
    bool odd = false;
    for (Py_ssize_t index = 0; bases && !odd && index < PyTuple_GET_SIZE(bases); index++) {
        PyTypeObject *base = (PyTypeObject *)PyTuple_GET_ITEM(bases, index);
        if (!PyType_HasFeature(base, Py_TPFLAGS_IMMUTABLETYPE) && base->tp_dict)
            WITH_LOCKED(base->tp_dict, odd = holds_odd_keys(base->tp_dict));
    }
    Py_XDECREF(bases);
    if (!odd)
        SET_RELAXED(ordinary_versions[version % ORDINARY_VERSIONS], version);
    return odd;
}

static PyObject *scan(PyObject *dict, PyObject *name)
{
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);)
        if (PyUnicode_Check(key) && PyUnicode_Compare(key, name) == 0)
            return Py_NewRef(value);
    return NULL;
}

Py_NO_INLINE PyObject *look_past_odd_keys(PyTypeObject *type, PyObject *name)
{
    PyObject *bases = Py_XNewRef(type->tp_mro), *found = NULL;
    for (Py_ssize_t index = 0; bases && !found && index < PyTuple_GET_SIZE(bases); index++) {
        PyObject *dict = PyType_GetDict((PyTypeObject *)PyTuple_GET_ITEM(bases, index));
        if (dict)
            WITH_LOCKED(dict, found = scan(dict, name));
        Py_XDECREF(dict);
    }
    Py_XDECREF(bases);
    return found;
}
