/* The module `racecheck.shadow._core`, documented in _core.pyi. Its functions parse their arguments and call the other files. */
#include "core.h"

#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) \
    return NULL

FUNCTION(mark_code)
{
    PyObject *code;
    int mark;
    PARSE("O!i", &PyCode_Type, &code, &mark);
    return set_code_mark(code, mark) < 0 ? NULL : Py_NewRef(Py_None);
}

FUNCTION(code_mark)
{
    PyObject *code;
    PARSE("O!", &PyCode_Type, &code);
    return PyLong_FromLong(code_mark(code));
}

FUNCTION(describe_operation)
{
    PyObject *function;
    Operation it;
    PARSE("OiiiiUU", &function, &it.effect, &it.subject, &it.key, &it.reads, &it.keyword, &it.method);
    if (it.subject > 3 || it.key > 3 || it.reads >> 4)
        return PyErr_Format(PyExc_ValueError, "only the first four arguments can be described");
    it.method = PyUnicode_GET_LENGTH(it.method) ? it.method : NULL;
    return describe_operation(function, it) < 0 ? NULL : Py_NewRef(Py_None);
}

FUNCTION(describe_types)
{
    PyObject *containers, *views, *adapters, *queues;
    PARSE("O!O!O!O!", &PyTuple_Type, &containers, &PyTuple_Type, &views, &PyTuple_Type, &adapters, &PyTuple_Type, &queues);
    /* The old tuples are kept, since other threads may be reading them. */
    container_types = Py_NewRef(containers);
    view_types = Py_NewRef(views);
    adapter_types = Py_NewRef(adapters);
    queue_types = Py_NewRef(queues);
    Py_RETURN_NONE;
}

FUNCTION(observe)
{
    PyObject *callback, *on_call = Py_None;
    int writes_only = 0;
    PARSE("O|pO", &callback, &writes_only, &on_call);
    observe_calls(on_call);
    set_observer(callback, writes_only);
    Py_RETURN_NONE;
}

FUNCTION(sees_deaths_of)
{
    PyTypeObject *type;
    PARSE("O!", &PyType_Type, &type);
    return PyBool_FromLong(sees_deaths_of(type));
}

FUNCTION(referent)
{
    PyObject *reference;
    PARSE("O", &reference);
    PyObject *referent = PyWeakref_Check(reference) ? weak_referent(reference) : NULL;
    return referent ? referent : Py_NewRef(Py_None);
}

FUNCTION(announce)
{
    PyObject *target, *key;
    int effect;
    PARSE("OOi", &target, &key, &effect);
    return notify(NULL, target, key, effect) < 0 ? NULL : PyBool_FromLong(RELAXED(observing));
}

FUNCTION(intercept)
{
    PyObject *builtin, *handler;
    PARSE("OO", &builtin, &handler);
    return intercept(builtin, handler);
}

FUNCTION(around)
{
    PyObject *function, *before, *after;
    int always = 0, is_thread = 0;
    PARSE("OOO|pp", &function, &before, &after, &always, &is_thread);
    return new_around(function, before, after, always, is_thread);
}

FUNCTION(lock_handler)
{
    PyObject *real;
    const char *action;
    PARSE("Os", &real, &action);
    return new_lock_handler(real, action);
}

FUNCTION(detect)
{
    int enabled;
    PARSE("p", &enabled);
    SET_RELAXED(detecting, enabled);
    forget_history();
    forget_reports();
    Thread *thread = enabled ? this_thread() : NULL;
    if (thread)
        count_thread(thread);
    Py_RETURN_NONE;
}

FUNCTION(detecting) { return PyBool_FromLong(RELAXED(detecting)); }

FUNCTION(current_thread)
{
    Thread *thread = this_thread();
    return thread ? Py_NewRef(thread) : PyErr_Format(PyExc_RuntimeError, "this thread has ended");
}

FUNCTION(join)
{
    PyObject *thread;
    PARSE("O!", &ThreadType, &thread);
    join_thread((Thread *)thread);
    Py_RETURN_NONE;
}

FUNCTION(release)
{
    PyObject *channel;
    long long key = LOCK_CHANNEL;
    PARSE("O|L", &channel, &key);
    channel_release(channel, key, false);
    Py_RETURN_NONE;
}

FUNCTION(acquire)
{
    PyObject *channel;
    long long key = LOCK_CHANNEL;
    PARSE("O|L", &channel, &key);
    channel_acquire(channel, key, false);
    Py_RETURN_NONE;
}

FUNCTION(give)
{
    PyObject *object;
    Py_ssize_t count;
    PARSE("On", &object, &count);
    give_permits(object, Py_MAX(count, 0));
    Py_RETURN_NONE;
}

FUNCTION(take)
{
    PyObject *object;
    Py_ssize_t remaining;
    PARSE("On", &object, &remaining);
    take_permit(object, Py_MAX(remaining, 0));
    Py_RETURN_NONE;
}

FUNCTION(rest)
{
    rest();
    Py_RETURN_NONE;
}

FUNCTION(filtered)
{
    PyObject *callback;
    PARSE("O", &callback);
    return new_filtered(callback);
}

FUNCTION(begin_filter)
{
    PyObject *classifier, *on_stretch, *readers, *sort_of;
    int reclassify;
    PARSE("OOO!Op", &classifier, &on_stretch, &PyDict_Type, &readers, &sort_of, &reclassify);
    describe_calls(readers, sort_of);
    return begin_filter(classifier, on_stretch, reclassify) < 0 ? NULL : Py_NewRef(Py_None);
}

FUNCTION(fast_steps) { return new_fast_steps(args); }

FUNCTION(lock_step)
{
    const char *action;
    PyObject *fields;
    PARSE("sO!", &action, &PyTuple_Type, &fields);
    return new_lock_step(action, fields);
}

FUNCTION(free_test)
{
    PyObject *is_held, *ids;
    PARSE("OO!", &is_held, &PySet_Type, &ids);
    return new_free_test(args);
}

static PyObject *py_identity_in_loop(PyObject *module, PyObject *value) { return identity_in_loop(value); }

FUNCTION(local_state)
{
    PyFrameObject *frame;
    PyObject *folder;
    int depth;
    PARSE("O!iU", &PyFrame_Type, &frame, &depth, &folder);
    return local_state(frame, depth, folder);
}

FUNCTION(innermost_in)
{
    PyObject *tables, *make_table;
    PARSE("O!O", &PyDict_Type, &tables, &make_table);
    return innermost_in(tables, make_table);
}

FUNCTION(end_filter) { return end_filter(); }

FUNCTION(hidden_progress) { return PyLong_FromUnsignedLongLong(hidden_progress()); }

FUNCTION(show_accesses)
{
    int count;
    PARSE("i", &count);
    show_accesses(count);
    Py_RETURN_NONE;
}

FUNCTION(switch_filter)
{
    unsigned short thread;
    PARSE("H", &thread);
    switch_in_filter(thread);
    Py_RETURN_NONE;
}

static PyObject *py_order(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    long number = count == 2 ? PyLong_AsLong(args[0]) : 0, mode = count == 2 ? PyLong_AsLong(args[1]) : 0;
    if (PyErr_Occurred())
        return NULL;
    if (filtering && labs(number) < 1 << 24)
        order_in_filter(number, mode);
    Py_RETURN_NONE;
}

FUNCTION(touch)
{
    PyObject *object;
    int writes;
    PARSE("Op", &object, &writes);
    if (filtering)
        touch_in_filter(object, writes);
    Py_RETURN_NONE;
}

FUNCTION(count_loops)
{
    int change;
    PARSE("i", &change);
    count_loops(change);
    Py_RETURN_NONE;
}

FUNCTION(run_task)
{
    unsigned long long task;
    unsigned int name;
    PARSE("KI", &task, &name);
    run_task(task, name);
    Py_RETURN_NONE;
}

/* Not `time.sleep`, which a search would take for a step of the program. */
FUNCTION(linger)
{
    int microseconds;
    PARSE("i", &microseconds);
    if (!RELAXED(observing)) {
        Py_BEGIN_ALLOW_THREADS
        usleep(microseconds);
        Py_END_ALLOW_THREADS
    }
    Py_RETURN_NONE;
}

FUNCTION(order_cached_results)
{
    PyTypeObject *type;
    PARSE("O!", &PyType_Type, &type);
    order_cached_results(type);
    Py_RETURN_NONE;
}

FUNCTION(hold)
{
    PyObject *lock;
    int blocking, shared = 0;
    PARSE("Op|p", &lock, &blocking, &shared);
    hold_lock(lock, blocking, shared, 1);
    Py_RETURN_NONE;
}

FUNCTION(unhold)
{
    PyObject *lock;
    PARSE("O", &lock);
    unhold_lock(lock, false, true);
    Py_RETURN_NONE;
}

FUNCTION(watch)
{
    PyObject *object, *label;
    int deep;
    PARSE("OUp", &object, &label, &deep);
    return PyBool_FromLong(watch_object(object, label, deep));
}

FUNCTION(watch_class)
{
    PyObject *type, *label;
    int deep;
    PARSE("O!Up", &PyType_Type, &type, &label, &deep);
    watch_class(type, label, deep);
    Py_RETURN_NONE;
}

FUNCTION(watch_arrays)
{
    PyObject *hook;
    Site *site;
    PARSE("OO!", &hook, &SiteType, &site);
    watch_arrays(hook, site);
    SET_RELAXED(watching_arrays, false);
    Py_RETURN_NONE;
}

FUNCTION(watch_numpy)
{
    PyTypeObject *array, *ufunc;
    int enabled;
    PARSE("O!O!p", &PyType_Type, &array, &PyType_Type, &ufunc, &enabled);
    watch_numpy(array, ufunc, enabled);
    Py_RETURN_NONE;
}

FUNCTION(owner_of)
{
    PyObject *object;
    PARSE("O", &object);
    return Py_NewRef(is_array(object) ? owner_of(object) : Py_None);
}

FUNCTION(select)
{
    PyObject *array, *key;
    Selection it;
    PARSE("OO", &array, &key);
    int found = is_array(array) ? select_in(array, key, &it) : NO_ITEMS;
    if (found == UNKNOWN_ITEMS)
        Py_RETURN_NONE;
    Py_ssize_t size = found == KNOWN_ITEMS ? (Py_ssize_t)(offsetof(Layout, axes) + it.layout.rank * sizeof(Axis)) : 0;
    return Py_BuildValue("(y#nn)", (char *)&it.layout, size, size ? it.index : -1, size ? it.item_size : 0);
}

FUNCTION(overlap)
{
    const char *bytes[2];
    Py_ssize_t sizes[2];
    Layout layouts[2] = {0};
    PARSE("y#y#", &bytes[0], &sizes[0], &bytes[1], &sizes[1]);
    for (int index = 0; index < 2; index++)
        memcpy(&layouts[index], bytes[index], Py_MIN((size_t)sizes[index], sizeof(Layout)));
    return PyBool_FromLong(sizes[0] && sizes[1] && overlap(&layouts[0], &layouts[1]));
}

FUNCTION(touch_array)
{
    PyObject *site, *array, *keys;
    int writes, tags, position;
    PARSE("OOO!pii", &site, &array, &PyTuple_Type, &keys, &writes, &tags, &position);
    for (Py_ssize_t index = 0; (is_array(array) || is_packed(array)) && index < PyTuple_GET_SIZE(keys); index++)
        touch_array(Py_IS_TYPE(site, &SiteType) ? (Site *)site : NULL, array, PyTuple_GET_ITEM(keys, index), writes, tags, position);
    Py_RETURN_NONE;
}

FUNCTION(pass_array)
{
    PyObject *array, *name;
    PARSE("OU", &array, &name);
    if (is_array(array))
        pass_array(array, name);
    Py_RETURN_NONE;
}

FUNCTION(recording) { return PyBool_FromLong(RELAXED(recording)); }

FUNCTION(on_watched_value)
{
    PyObject *callback;
    PARSE("O", &callback);
    adopt_callback = Py_NewRef(callback);
    Py_RETURN_NONE;
}

FUNCTION(begin_import) { return PyLong_FromUnsignedLongLong(RELAXED(detecting) ? begin_import() : 0); }

FUNCTION(end_import)
{
    unsigned long long began;
    PARSE("K", &began);
    end_import(began);
    Py_RETURN_NONE;
}

FUNCTION(settle)
{
    if (RELAXED(detecting))
        settle_threads(!has_events());
    forget_reports();
    Py_RETURN_NONE;
}

FUNCTION(after_fork)
{
    threads_after_fork();
    Py_RETURN_NONE;
}

FUNCTION(drain) { return drain_events(); }

FUNCTION(take_log)
{
    Py_ssize_t room;
    PARSE("n", &room);
    return take_log(room);
}

FUNCTION(context)
{
    unsigned int number;
    PARSE("I", &number);
    return describe_context(number);
}

FUNCTION(source_of)
{
    unsigned int number;
    PARSE("I", &number);
    return PyLong_FromUnsignedLong(source_of(number));
}

FUNCTION(explain_crashes)
{
    int descriptor;
    const char *folder, *activity, *option;
    PARSE("iyyy", &descriptor, &folder, &activity, &option);
    explain_crashes(descriptor, folder, activity, option);
    Py_RETURN_NONE;
}

FUNCTION(threads) { return list_threads(); }

FUNCTION(statistics)
{
    return Py_BuildValue("{sl sl sl sl sl sl sl sK}", "shadows", count_shadows(), "watched", RELAXED(statistics.watched),
                         "items_forgotten", RELAXED(statistics.items_forgotten), "threads_merged",
                         RELAXED(statistics.threads_merged), "nestings_dropped", RELAXED(statistics.nestings_dropped),
                         "deep_calls", RELAXED(statistics.deep_calls), "internal_errors", RELAXED(statistics.internal_errors), "floor", (unsigned long long)RELAXED(floor_time));
}

#define WITH_ARGUMENTS(name) {#name, py_##name, METH_VARARGS}
#define WITHOUT(name) {#name, py_##name, METH_NOARGS}
static PyMethodDef functions[] = {
    WITH_ARGUMENTS(mark_code), WITH_ARGUMENTS(code_mark), WITH_ARGUMENTS(describe_operation),
    WITH_ARGUMENTS(describe_types), WITH_ARGUMENTS(observe), WITH_ARGUMENTS(announce), WITH_ARGUMENTS(intercept),
    WITH_ARGUMENTS(around), WITH_ARGUMENTS(lock_handler), WITH_ARGUMENTS(detect), WITHOUT(detecting),
    WITHOUT(current_thread), WITH_ARGUMENTS(join), WITH_ARGUMENTS(release), WITH_ARGUMENTS(acquire),
    {"before_put", (PyCFunction)(void (*)(void))before_put, METH_FASTCALL},
    {"after_get", (PyCFunction)(void (*)(void))after_get, METH_FASTCALL},
    WITH_ARGUMENTS(give), WITH_ARGUMENTS(take), WITHOUT(rest),
    WITH_ARGUMENTS(filtered), WITH_ARGUMENTS(begin_filter), WITH_ARGUMENTS(end_filter), WITH_ARGUMENTS(touch),
    WITH_ARGUMENTS(hidden_progress), WITH_ARGUMENTS(show_accesses), WITH_ARGUMENTS(switch_filter),
    WITH_ARGUMENTS(fast_steps), {"identity_in_loop", py_identity_in_loop, METH_O}, WITH_ARGUMENTS(local_state),
    WITH_ARGUMENTS(innermost_in), WITH_ARGUMENTS(lock_step), WITH_ARGUMENTS(free_test),
    {"order", (PyCFunction)(void (*)(void))py_order, METH_FASTCALL},
    WITH_ARGUMENTS(count_loops), WITH_ARGUMENTS(run_task),
    WITH_ARGUMENTS(linger), WITH_ARGUMENTS(hold), WITH_ARGUMENTS(unhold), WITH_ARGUMENTS(watch),
    WITH_ARGUMENTS(watch_class), WITH_ARGUMENTS(on_watched_value), WITHOUT(begin_import), WITH_ARGUMENTS(end_import),
    WITHOUT(settle), WITHOUT(after_fork), WITHOUT(drain), WITH_ARGUMENTS(context), WITHOUT(threads), WITHOUT(statistics),
    WITH_ARGUMENTS(sees_deaths_of), WITH_ARGUMENTS(referent),
    WITH_ARGUMENTS(source_of), WITH_ARGUMENTS(take_log), WITH_ARGUMENTS(order_cached_results),
    WITH_ARGUMENTS(explain_crashes), WITH_ARGUMENTS(watch_arrays), WITH_ARGUMENTS(watch_numpy), WITH_ARGUMENTS(owner_of),
    WITH_ARGUMENTS(select), WITH_ARGUMENTS(overlap), WITH_ARGUMENTS(touch_array), WITH_ARGUMENTS(pass_array), WITHOUT(recording),
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "racecheck.shadow._core", NULL, -1, functions};

PyMODINIT_FUNC PyInit__core(void)
{
    PyTypeObject *types[] = {&SiteType, &ThreadType, &ProxyType, &StepperType, &LoaderType, &AroundType, &LockHandlerType};
    PyObject *module = PyModule_Create(&definition);
    if (!module)
        return NULL;
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    bool failed = false;
    for (size_t index = 0; !failed && index < sizeof types / sizeof *types; index++)
        failed = PyModule_AddType(module, types[index]) < 0;
    failed = failed || gate_init(module) < 0 || events_init() < 0 || sites_init() < 0 || frames_init() < 0 || table_init() < 0 ||
             deaths_init() < 0 || containers_init() < 0 || lookups_init() < 0 || loops_init() < 0 ||
             !(unchecked_array_calls = PySet_New(NULL)) || PyModule_AddObjectRef(module, "by_address", by_address) < 0 ||
             PyModule_AddObjectRef(module, "unchecked_array_calls", unchecked_array_calls) < 0 ||
             PyModule_AddObjectRef(module, "untracked_types", untracked_types) < 0;
    if (failed)
        Py_CLEAR(module);
    return module;
}
