/* Attributes, globals and closure cells: which of them are memory, and whose. */
#include "core.h"

PyObject *adopt_callback;

bool has_dict(PyTypeObject *type) { return type->tp_dictoffset || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT); }

/* Such a class may lock, or store somewhere else. What it does is seen in its own code. */
bool has_python_setattr(PyObject *object)
{
    setattrofunc store = Py_TYPE(object)->tp_setattro;
    if (store == PyObject_GenericSetAttr || store == PyType_Type.tp_setattro)
        return false;
    PyObject *method = type_lookup(Py_TYPE(object), interned[SETATTR]);
    bool python = method && !Py_IS_TYPE(method, &PyWrapperDescr_Type);
    Py_XDECREF(method);
    return python;
}

static bool is_method(PyObject *found)
{
    return PyType_HasFeature(Py_TYPE(found), Py_TPFLAGS_METHOD_DESCRIPTOR) || Py_IS_TYPE(found, &PyClassMethod_Type) ||
           Py_IS_TYPE(found, &PyStaticMethod_Type) || Py_IS_TYPE(found, &PyClassMethodDescr_Type);
}

/* Fetching a method is not recorded, for speed. A class's other descriptors may be replaced by values. */
static bool locate_in_class(PyTypeObject *type, Place *place, bool writes)
{
    if (PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE))
        return false;
    PyObject *found = type_lookup(Py_TYPE(type), place->name);
    bool stored = !found || !Py_TYPE(found)->tp_descr_set;
    Py_XSETREF(found, stored ? type_lookup(type, place->name) : NULL);
    stored = stored && (writes || !found || !is_method(found));
    place->class_too = found && !has_odd_keys(type);
    Py_XDECREF(found);
    return stored;
}

/* False for what is code rather than memory: methods, properties, and C types with their own storage. */
bool locate(PyObject *object, PyObject *name, uint64_t key, bool writes, Place *place)
{
    PyTypeObject *type = Py_TYPE(object);
    *place = (Place){.object = object, .name = name, .key = key, .sort = AN_ATTRIBUTE};
    if (PyType_Check(object))
        return locate_in_class((PyTypeObject *)object, place, writes);
    if (type->tp_setattro != PyObject_GenericSetAttr && !has_python_setattr(object))
        return false;

    PyObject *found = type_lookup(type, name);
    bool stored = has_dict(type);
    place->plain = !found || !Py_TYPE(found)->tp_descr_get;
    if (found && Py_IS_TYPE(found, &PyMemberDescr_Type))
        stored = place->plain = !(((PyMemberDescrObject *)found)->d_member->flags & READONLY);
    else if (found && (Py_TYPE(found)->tp_descr_set || is_method(found)))
        stored = false;
    else if (found && !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE))
        stored = place->class_too = true;
    if (has_odd_keys(type)) /* Either would have a hook fetch the attribute. */
        place->plain = place->class_too = false;
    if (stored && !found && type->tp_getattro != PyObject_GenericGetAttr && PyModule_Check(object)) {
        place->object = PyModule_GetDict(object);
        place->sort = A_GLOBAL;
    }
    Py_XDECREF(found);
    return stored;
}

bool locate_at(Site *site, PyObject *object, Place *place)
{
    PyTypeObject *type = Py_TYPE(object);
    int verdict = site->hook == HOOK_METHOD ? 0 : remembered(site, type);
    if (verdict) {
        *place = (Place){object, site->name, site->key, AN_ATTRIBUTE, .class_too = verdict & CLASS_TOO, .plain = verdict & PLAIN};
        return verdict & STORED;
    }
    unsigned int version = type->tp_version_tag;
    bool stored = locate(object, site->name, site->key, site->hook == HOOK_STORE || site->hook == HOOK_DELETE, place);
    if (site->hook != HOOK_METHOD && !PyType_Check(object) && !PyModule_Check(object))
        remember(site, version, KNOWN | stored * STORED | place->plain * PLAIN | place->class_too * CLASS_TOO);
    return stored;
}

int notify_place(Site *site, const Place *place, int effect)
{
    if (place->sort == A_GLOBAL)
        effect = effect == READ_ATTRIBUTE ? GET : effect == WRITE_ATTRIBUTE ? SET : DELETE;
    return RELAXED(observing) ? notify(site, place->object, place->name, effect) : 0;
}

/* Replacing a method or `__class__` is no race, but a search has to undo it between schedules. */
int notify_code_write(Site *site, PyObject *object, PyObject *name, int effect)
{
    PyTypeObject *type = Py_TYPE(object);
    if (!RELAXED(observing) || effect == READ_ATTRIBUTE)
        return 0;
    if (!PyType_Check(object) && type->tp_setattro != PyObject_GenericSetAttr && !has_python_setattr(object))
        return notify_store_in_c(site, object);
    PyObject *found = type_lookup(type, name);
    bool has_setter = found && Py_TYPE(found)->tp_descr_set && !Py_IS_TYPE(found, &PyGetSetDescr_Type);
    Py_XDECREF(found);
    return has_setter ? 0 : notify(site, object, name, effect);
}

/* An attribute that the object does not have itself is a read of the class that has. */
static void record_inherited(const Place *place, Access access)
{
    PyObject *object = place->object;
    bool is_class = PyType_Check(object);
    PyObject *value = place->plain ? PyObject_GenericGetAttr(object, place->name) : NULL;
    PyObject *bases = Py_XNewRef((is_class ? (PyTypeObject *)object : Py_TYPE(object))->tp_mro);
    for (Py_ssize_t index = 0; bases && index < PyTuple_GET_SIZE(bases); index++) {
        PyTypeObject *base = (PyTypeObject *)PyTuple_GET_ITEM(bases, index);
        PyObject *defined = PyType_HasFeature(base, Py_TPFLAGS_IMMUTABLETYPE) ? NULL : PyDict_GetItem(base->tp_dict, place->name);
        if (!defined)
            continue;
        access.object = (PyObject *)base;
        access.tags &= ~(FRESH | FEEDS); /* `self.n += 1` writes to the instance */
        if (access.object != object && (!place->plain || defined == value))
            check_access(&access);
        break;
    }
    Py_XDECREF(bases);
    Py_XDECREF(value);
}

static bool is_watched(PyObject *object, bool deep)
{
    Shadow *shadow = open_shadow(object);
    if (!shadow)
        return true;
    bool watched = shadow->adopted && (shadow->deep || !deep);
    close_shadow(object);
    return watched;
}

/* What a watched object holds is watched from the first time that it is fetched. */
void adopt(PyObject *value, PyObject *label, PyObject *name, bool deep)
{
    if (!adopt_callback || !(deep ? !is_immutable(value) && !PyCallable_Check(value) : family_of(value)) || is_watched(value, deep))
        return;
    SAVE_ERROR;
    PyObject *done = PyObject_CallFunction(adopt_callback, "OOOO", value, label, name, deep ? Py_True : Py_False);
    statistics.internal_errors += !done && PyErr_ExceptionMatches(PyExc_Exception) && !PyErr_ExceptionMatches(PyExc_RecursionError);
    Py_XDECREF(done);
    RESTORE_ERROR;
}

void record_place(Site *site, const Place *place, int effect, int dropped_tags)
{
    if (!RELAXED(recording))
        return;
    bool reads = effect == READ_ATTRIBUTE;
    Access access = {
        .site = site, .sort = place->sort, .tags = site->tags & ~dropped_tags, .object = place->object,
        .key = place->name, .cell = place->key, .sees_value = reads || site->hook == HOOK_AUGMENT,
        .cell_extent = reads ? READS_ITEMS : effect == WRITE_ATTRIBUTE ? WRITES_ITEMS : WRITES_ITEMS | REMOVES,
    };
    check_access(&access);
    if (!reads || !(place->class_too || (access.label && place->plain && place->sort == AN_ATTRIBUTE)))
        return;
    SAVE_ERROR;
    if (place->class_too)
        record_inherited(place, access);
    PyObject *value = access.label && place->plain ? PyObject_GenericGetAttr(place->object, place->name) : NULL;
    if (value)
        adopt(value, access.label, place->name, access.deep);
    Py_XDECREF(value);
    RESTORE_ERROR;
}

/* From now on an item of the object's `__dict__` is also its attribute. */
void link_namespace(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    bool is_class = PyType_Check(object);
    if (!RELAXED(detecting) || PyModule_Check(object) || !has_dict(type) || (is_class && PyType_HasFeature((PyTypeObject *)object, Py_TPFLAGS_IMMUTABLETYPE)))
        return;
    PyObject *dict = is_class ? Py_XNewRef(((PyTypeObject *)object)->tp_dict) : PyObject_GenericGetDict(object, NULL);
    Owner owner = {object, dict ? PyType_GetName(is_class ? (PyTypeObject *)object : type) : NULL};
    Shadow *shadow = owner.name ? open_shadow(object) : NULL;
    if (shadow) {
        owner.serial = shadow->serial;
        shadow->is_owner = true;
        close_shadow(object);
    }
    /* An object that is its own `__dict__` has the same cells for both already. */
    if (shadow && dict != object && (shadow = open_shadow(dict))) {
        Owner old = need_rare(shadow)->owner;
        shadow->rare->owner = owner;
        owner = old;
        close_shadow(dict);
    }
    Py_XDECREF(owner.name);
    Py_XDECREF(dict);
    PyErr_Clear();
}

/* A load's hook is given the value just loaded, and a store's the value about to be stored. */
PyObject *variable_hook(Site *site, PyObject *value)
{
    bool global = site->hook < HOOK_LOAD_CELL;
    int effect = site->hook - (global ? HOOK_LOAD_GLOBAL : HOOK_LOAD_CELL);
    PyObject *holder = global ? PyEval_GetGlobals() : frame_cell(site->name);
    if (!holder)
        return Py_NewRef(value);
    Place place = {.object = holder, .name = site->name, .key = site->key, .sort = global ? A_GLOBAL : A_CELL};
    PyObject *now = NULL;
    if (RELAXED(observing)) {
        if (notify_place(site, &place, effect) < 0)
            return NULL;
        /* Another thread may have run meanwhile. */
        now = effect != READ_ATTRIBUTE ? NULL : global ? dict_lookup(holder, site->name) : PyCell_Get(holder);
    }
    value = now ? now : Py_NewRef(value);
    int dropped_tags = 0;
    if (site->tags & UPDATES && site->tags & CHANGES) { /* `items += more` stores the same list back. */
        PyObject *old = global ? dict_lookup(holder, site->name) : PyCell_Get(holder);
        dropped_tags = changes_in_place(old, NULL) ? FEEDS | UPDATES : CHANGES;
        Py_XDECREF(old);
    }
    record_place(site, &place, effect, dropped_tags);
    return value;
}
