/* Tells keys apart without calling their `__hash__` or `__eq__`, which a program could notice. */
#include "core.h"

#define MAX_DEPTH 6

typedef struct { uint64_t hash; int depth, fields; bool *exact; } Digest;

static uint64_t digest_of(PyObject *key, int depth, bool *exact);

static int add_field(PyObject *field, Digest *digest)
{
    if (PyDict_CheckExact(field)) /* the instance's own, where it has been made */
        return PyDict_Type.tp_traverse(field, (visitproc)add_field, digest);
    if (!PyType_Check(field)) {
        digest->hash = mix(digest->hash) + digest_of(field, digest->depth + 1, digest->exact);
        digest->fields++;
    }
    return 0;
}

static PyObject *referent_of(PyObject *reference)
{
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *referent;
    PyWeakref_GetRef(reference, &referent);
    return referent;
#else
    return Py_NewRef(PyWeakref_GET_OBJECT(reference));
#endif
}

static uint64_t digest_of(PyObject *key, int depth, bool *exact)
{
    if (PyUnicode_Check(key))
        return PyUnicode_Type.tp_hash(key);
    if (PyLong_Check(key)) {
        int overflow;
        long long value = PyLong_AsLongLongAndOverflow(key, &overflow);
        return overflow ? mix(PyLong_Type.tp_hash(key)) : (uint64_t)value;
    }
    if (PyFloat_Check(key)) {
        union { double value; uint64_t bits; } number = {PyFloat_AS_DOUBLE(key)};
        bool whole = fabs(number.value) < 1e18 && number.value == (double)(long long)number.value;
        return whole ? (uint64_t)(long long)number.value : number.bits;
    }
    if (PyBytes_Check(key))
        return PyBytes_Type.tp_hash(key) + 1;
    if (PyFrozenSet_Check(key))
        return PyFrozenSet_Type.tp_hash(key);
    *exact &= depth <= MAX_DEPTH;
    if (key == Py_None || depth > MAX_DEPTH)
        return mix((uintptr_t)key);
    if (PyTuple_Check(key)) {
        uint64_t hash = 0x7A9E;
        for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(key); index++)
            hash = mix(hash) + digest_of(PyTuple_GET_ITEM(key, index), depth + 1, exact);
        return mix(hash);
    }
    if (PyMethod_Check(key))
        return mix(mix(identity_of(PyMethod_GET_SELF(key))) + (uintptr_t)PyMethod_GET_FUNCTION(key));
    if (PyWeakref_CheckRef(key)) {
        PyObject *referent = referent_of(key);
        uint64_t hash = referent && referent != Py_None ? digest_of(referent, depth + 1, exact) : mix((uintptr_t)key);
        Py_XDECREF(referent);
        return hash;
    }
    PyTypeObject *type = Py_TYPE(key);
    if (type->tp_richcompare == PyBaseObject_Type.tp_richcompare || PyType_Check(key))
        return mix(identity_of(key) + 0x1D);

    /* It has its own idea of equality. Equal fields are the best guess at that. */
    *exact = false;
    if (type->tp_hash == PyObject_HashNotImplemented)
        return mix((uintptr_t)key);
    if (type->tp_hash == PyBaseObject_Type.tp_hash)
        return mix(identity_of(key) + 0x1D);
    if (!PyObject_IS_GC(key) && PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) {
        Py_hash_t hash = type->tp_hash(key); /* a date or a decimal: written in C, and cached */
        if (hash == -1)
            PyErr_Clear();
        return hash;
    }
    Digest digest = {(uintptr_t)type, depth + 2, 0, exact};
    if (PyObject_IS_GC(key))
        WITH_LOCKED(key, type->tp_traverse(key, (visitproc)add_field, &digest));
    return digest.fields ? mix(digest.hash) : mix(identity_of(key) + 0x1D);
}

/* Equal keys get one result where `exact` stays true. Elsewhere they may get two, and a race go unseen. */
uint64_t fingerprint(PyObject *key, bool *exact) { return cell_key(digest_of(key, 0, exact)); }
