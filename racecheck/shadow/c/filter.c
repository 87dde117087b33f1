/* Keeps from the explorer the accesses that do not race, so that a long schedule runs at C's speed.
 *
 * Context switches are needed only at synchronisation and at accesses that race, as in CHESS (Musuvathi and
 * others, OSDI 2008). The explorer says which sites to hide. Every access is still checked for a race, and each
 * hidden one is logged. The sites that hid accesses of a location which raced are handed back, and the explorer
 * knows that this schedule's trace was not whole. All of this runs on one OS thread.
 */
#include "core.h"

#define STRETCH 200000 /* hidden accesses in one time slice */
#define MAX_HIDDEN 10000000
#define MAX_LOGGED 4000000

#define MANY_READERS UINT32_MAX

typedef struct { uint32_t thread, time; } Epoch;
typedef struct { Epoch write, read; bool raced; } Location;
/* An object is one location until it is split: then its attributes get their own, unless it is used as a whole.
 * That is done when a second thread comes, or sooner at a site for which that has proved too late. */
typedef struct {
    Location whole, before_split;
    uint32_t first_thread;
    bool is_split, is_used_whole, may_have_raced, has_assumed_write;
} Entry;
/* It `may_have_raced` with an access from before the split, whose attribute is not known. */
typedef struct { uint64_t key; Location location; bool may_have_raced; } Attribute;
enum Treatment { SHOWN, HIDDEN, HIDDEN_AND_SPLIT }; /* as in runtime/access_filter.py */
typedef struct { PyObject *object; uint32_t entry; } Address; /* entry 0 once the object has died */
typedef struct { Site *site; uint32_t entry; bool is_assumed_write; } Hidden;

THREAD_LOCAL bool filtering;
static PyObject *classify, *on_stretch;
const Native *native;
static PyThreadState *owner;
static bool is_shown; /* the access that is on its way to `filtered` has been through `hides` */
static uint32_t epoch = 1;
static uint64_t earlier_entries, hidden, progress;
static int stretch_left, to_show;
static uint32_t current, now = 1;
static bool exposed[4096];
static Address *addresses;
static Entry *entries;
static Hidden *logged;
static Attribute *attributes;
static Clock **clocks, *own_clock; /* see `clock_at` */
static uint32_t attribute_count, attribute_capacity, clock_count;
static uint32_t address_count, address_capacity, entry_count, logged_count;

static inline Address *address_of(PyObject *object)
{
    uint32_t index = ((uintptr_t)object >> 4) * 0x9E3779B97F4A7C15u >> 32 & (address_capacity - 1);
    while (addresses[index].object && addresses[index].object != object)
        index = (index + 1) & (address_capacity - 1);
    return &addresses[index];
}

static void set_entry(PyObject *object, uint32_t entry)
{
    if (2 * address_count >= address_capacity) {
        Address *old = addresses;
        uint32_t old_capacity = address_capacity;
        addresses = zeroed((address_capacity *= 2) * sizeof *addresses);
        while (old_capacity--)
            if (old[old_capacity].object)
                *address_of(old[old_capacity].object) = old[old_capacity];
        free(old);
    }
    Address *address = address_of(object);
    address_count += !address->object;
    *address = (Address){object, entry};
}

static inline bool *has_exposed_namespace(PyTypeObject *type) { return &exposed[mix((uintptr_t)type) % sizeof exposed]; }

/* An object shares its entry with its `__dict__`. One whose death is not seen can only look more shared. */
static Py_NO_INLINE uint32_t add_entry(PyObject *object)
{
    bool has_namespace = *has_exposed_namespace(Py_TYPE(object)) && has_dict(Py_TYPE(object)) && !PyType_Check(object) && !family_of(object);
    PyObject *namespace = has_namespace ? PyObject_GenericGetDict(object, NULL) : NULL;
    if (has_namespace && !namespace)
        PyErr_Clear();
    sees_deaths_of(Py_TYPE(object));
    uint32_t entry = address_of(object)->entry;
    entry = entry || !namespace ? entry : address_of(namespace)->entry;
    if (!entry) {
        MAKE_ROOM(entries, entry_count);
        entries[entry = entry_count++] = (Entry){.first_thread = current};
    }
    set_entry(object, entry);
    if (namespace)
        set_entry(namespace, entry);
    Py_XDECREF(namespace);
    return entry;
}

/* Making every object's `__dict__` would slow it, so that is done only for classes whose code asks for one. */
void expose_namespace(PyObject *object)
{
    *has_exposed_namespace(Py_TYPE(object)) = true;
    if (filtering)
        add_entry(object);
}

static inline bool is_ordered(Epoch epoch)
{
    return epoch.thread == current || (epoch.thread != MANY_READERS && epoch.time <= known(own_clock, epoch.thread).hard);
}

static inline bool races(const Location *location, bool writes)
{
    return !is_ordered(location->write) || (writes && !is_ordered(location->read));
}

/* As FastTrack does, but that a write after unordered reads always counts as a race. */
static inline void check(Location *location, bool writes)
{
    location->raced |= races(location, writes);
    if (writes)
        location->write = (Epoch){current, now};
    else
        location->read = (Epoch){is_ordered(location->read) ? current : MANY_READERS, now};
}

static Attribute *attribute_of(uint32_t entry, uint64_t name)
{
    uint64_t key = mix(name + entry) | 1;
    uint32_t index = key >> 1 & (attribute_capacity - 1);
    while (attributes[index].key && attributes[index].key != key)
        index = (index + 1) & (attribute_capacity - 1);
    return &attributes[index];
}

static Py_NO_INLINE Attribute *add_attribute(uint32_t entry, uint64_t name)
{
    if (2 * ++attribute_count >= attribute_capacity) {
        Attribute *old = attributes;
        uint32_t old_capacity = attribute_capacity, mask = (attribute_capacity *= 2) - 1;
        attributes = zeroed(attribute_capacity * sizeof *attributes);
        while (old_capacity--) {
            uint32_t index = old[old_capacity].key >> 1 & mask;
            while (old[old_capacity].key && attributes[index].key)
                index = (index + 1) & mask;
            if (old[old_capacity].key)
                attributes[index] = old[old_capacity];
        }
        free(old);
    }
    Attribute *attribute = attribute_of(entry, name);
    *attribute = (Attribute){mix(name + entry) | 1};
    return attribute;
}

/* `name` is the key of an attribute, or 0. */
static inline uint32_t touch(PyObject *object, uint64_t name, bool writes, bool splits)
{
    uint32_t number = address_of(object)->entry;
    number = number ? number : add_entry(object);
    Entry *entry = &entries[number];
    if ((splits || entry->first_thread != current) && !entry->is_split) {
        entry->is_split = true;
        entry->before_split = entry->whole;
    }
    entry->is_used_whole |= !name;
    check(&entry->whole, writes);
    if (entry->is_split && !entry->is_used_whole) {
        Attribute *attribute = attribute_of(number, name);
        attribute = attribute->key ? attribute : add_attribute(number, name);
        check(&attribute->location, writes);
        if (races(&entry->before_split, writes))
            entry->may_have_raced = attribute->may_have_raced = true;
    }
    return number;
}

static bool raced(const Hidden *access)
{
    Entry *entry = &entries[access->entry];
    /* Once the call that was assumed to write is shown, there may be no race. */
    if (!entry->whole.raced || entry->is_used_whole)
        return entry->whole.raced && access->is_assumed_write == entry->has_assumed_write;
    Attribute *attribute = attribute_of(access->entry, access->site->key);
    return attribute->location.raced || (attribute->may_have_raced && access->site->treatment != HIDDEN);
}

void touch_in_filter(PyObject *object, bool writes) { touch(object, 0, writes, false); }

/* Threads have the even indexes, and the channels of synchronisation the odd ones. */
static Clock **clock_at(uint32_t index)
{
    for (; clock_count <= index; clocks[clock_count++] = NULL)
        MAKE_ROOM(clocks, clock_count);
    return &clocks[index];
}

static void order(uint32_t channel, bool acquires, bool releases)
{
    Clock **shared = clock_at(2 * channel + 1);
    if (acquires)
        clock_join(&own_clock, *shared, true);
    if (releases) {
        clock_join(shared, own_clock, true);
        clock_advance(shared, current, now++, true);
    }
}

/* Only steps that conflict may order accesses, since only of those is the other order tried too. */
void order_in_filter(int number, int mode)
{
    enum { WRITE = 1 << 0, RESIZES = 1 << 1, SIZE_ONLY = 1 << 3 }; /* as in primitives/base.py */
    uint32_t channel = number > 0 ? 3 * number : 2 - 3 * number;
    if (!(mode & SIZE_ONLY))
        order(channel, true, mode & WRITE);
    if (mode & (SIZE_ONLY | RESIZES) && number > 0)
        order(channel + 1, mode & SIZE_ONLY, mode & RESIZES);
}

void forget_in_filter(PyObject *object) { address_of(object)->entry = 0; }

/* The answer as a number, which is 0 for None, or -1 with an error. */
static Py_NO_INLINE int ask(PyObject *callback, PyObject *argument)
{
    PyObject *answer = argument ? PyObject_CallOneArg(callback, argument) : PyObject_CallNoArgs(callback);
    int number = !answer ? -1 : answer == Py_None ? 0 : PyLong_AsLong(answer);
    Py_XDECREF(answer);
    return number;
}

/* -1 with an error. */
static inline int treatment_of(Site *site)
{
    if (site->filter_epoch != epoch) {
        int treatment = ask(classify, (PyObject *)site);
        if (treatment < 0 || !filtering)
            return treatment < 0 ? -1 : SHOWN;
        site->filter_epoch = epoch;
        site->treatment = treatment;
    }
    return site->treatment;
}

/* Counts one more as hidden and returns 1, unless it is time to show some. -1 with an error. */
static inline int count_hidden(bool makes_progress)
{
    if (hidden >= MAX_HIDDEN || logged_count >= MAX_LOGGED)
        return 0;
    if (to_show)
        return to_show--, 0;
    if (!stretch_left--) {
        stretch_left = STRETCH;
        return ask(on_stretch, NULL) < 0 ? -1 : 0;
    }
    hidden++;
    progress += makes_progress;
    return 1;
}

static inline void log_hidden(Site *site, uint32_t entry, bool is_assumed_write)
{
    uint64_t name = 2 * (earlier_entries + entry) + is_assumed_write;
    if (site->logged_entry != name) {
        site->logged_entry = name;
        MAKE_ROOM(logged, logged_count);
        logged[logged_count++] = (Hidden){site, entry, is_assumed_write};
    }
}

/* 1 if the access is hidden, 0 if the explorer must see it, or -1 with an error. */
int hides(Site *site, PyObject *target, PyObject *key, int effect)
{
    bool writes = !(READ_EFFECTS >> effect & 1), has_site = (PyObject *)site != Py_None;
    /* Instances see what is written to their class. */
    int treatment = has_site && effect < SORT && !(writes && PyType_Check(target)) ? treatment_of(site) : SHOWN;
    if (treatment < 0)
        return -1;
    bool is_named = effect <= DELETE_ATTRIBUTE && has_site && site->name == key;
    uint32_t entry = touch(target, is_named ? site->key : 0, writes, treatment != HIDDEN);
    int status = treatment == SHOWN ? 0 : count_hidden(writes || effect == ITERATE);
    if (status > 0)
        log_hidden(site, entry, false);
    return status;
}

void hide_use(Site *site, Use use)
{
    uint32_t entry = touch(use.object, 0, use.writes, false);
    entries[entry].has_assumed_write |= use.writes;
    log_hidden(site, entry, use.writes);
}

/* As `hides`, for all the objects of one call. */
int hides_uses(Site *site, const Use *uses, int count)
{
    if (!count)
        return 1;
    bool writes = false;
    for (int index = 0; index < count; index++)
        writes |= uses[index].writes;
    int treatment = treatment_of(site), status = treatment <= SHOWN ? treatment : count_hidden(writes);
    for (int index = 0; status > 0 && index < count; index++)
        hide_use(site, uses[index]);
    return status;
}

/* `hides`, ahead of the observer, for an access that the observer would only pass on to `filtered`. */
int hides_at_once(Site *site, PyObject *target, PyObject *key, int effect)
{
    if (*native->level != CONCURRENT || owner->tracing || (!(READ_EFFECTS >> effect & 1) && native->is_old(target)))
        return 0;
    int status = hides(site ? site : (Site *)Py_None, target, key, effect);
    is_shown = !status;
    return status;
}

static PyObject *filtered(PyObject *observer, PyObject *const *args, Py_ssize_t count)
{
    bool is_access = count == 4 && (args[0] == Py_None || Py_IS_TYPE(args[0], &SiteType)) && PyLong_CheckExact(args[3]);
    bool is_due = filtering && is_access && !is_shown;
    is_shown = false;
    int status = is_due ? hides((Site *)args[0], args[1], args[2], PyLong_AsUnsignedLongMask(args[3]) & 31) : 0;
    return status < 0 ? NULL : status ? Py_NewRef(Py_None) : PyObject_Vectorcall(observer, args, count, NULL);
}

PyObject *new_filtered(PyObject *observer)
{
    static PyMethodDef method = {"filtered", (PyCFunction)(void (*)(void))filtered, METH_FASTCALL};
    return PyCFunction_New(&method, observer);
}

void switch_in_filter(uint32_t thread)
{
    if (filtering) {
        *clock_at(2 * current) = own_clock;
        own_clock = *clock_at(2 * thread);
        *clock_at(2 * thread) = NULL;
    }
    current = thread;
    stretch_left = STRETCH;
    to_show = 0;
}

void show_accesses(int count) { to_show = Py_MAX(to_show, count); }

uint64_t hidden_progress(void) { return progress; }

int find_native(void) { return native || (native = PyCapsule_Import(NATIVE_CAPSULE, 0)) ? 0 : -1; }

int begin_filter(PyObject *classifier, PyObject *stretch_callback, bool reclassify)
{
    if (find_native() < 0)
        return -1;
    owner = PyThreadState_Get();
    Py_XSETREF(classify, Py_NewRef(classifier));
    Py_XSETREF(on_stretch, Py_NewRef(stretch_callback));
    epoch += reclassify;
    sees_deaths_of(&PyDict_Type);
    earlier_entries += entry_count;
    free(addresses);
    addresses = zeroed((address_capacity = 1024) * sizeof *addresses);
    address_count = entry_count = logged_count = hidden = 0;
    MAKE_ROOM(entries, entry_count);
    entry_count++;
    free(attributes);
    attributes = zeroed((attribute_capacity = 256) * sizeof *attributes);
    attribute_count = 0;
    for (now = 1; clock_count; clock_drop(clocks[--clock_count])) {}
    clock_drop(own_clock);
    own_clock = NULL;
    filtering = false;
    switch_in_filter(current);
    filtering = true;
    return 0;
}

PyObject *end_filter(void)
{
    filtering = false;
    PyObject *racing = PySet_New(NULL), *to_split = PySet_New(NULL);
    for (Hidden *each = logged; racing && to_split && each < logged + logged_count; each++) {
        bool was_coarse = entries[each->entry].may_have_raced && each->site->treatment == HIDDEN;
        PyObject *sites = raced(each) ? racing : was_coarse ? to_split : NULL;
        if (sites && PySet_Add(sites, (PyObject *)each->site) < 0)
            Py_CLEAR(racing);
    }
    logged_count = 0;
    Py_CLEAR(classify);
    Py_CLEAR(on_stretch);
    return Py_BuildValue("(KNN)", (unsigned long long)hidden, racing, to_split);
}
