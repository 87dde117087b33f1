/* What the files of the shadow core share.
 *
 * Locking: with a GIL there is none, since nothing here lets go of it in mid-update. Without one,
 * each structure has a spin lock. No Python code runs and no Python object is made or freed under
 * a spin lock, so a holder is never stopped by the collector or by fork. A stripe of the shadow
 * table may be held while another lock is taken, never the reverse.
 */
#ifndef RACECHECK_CORE_H
#define RACECHECK_CORE_H

#include "basics.h"
#include "native.h"

/* These five mirror shadow/effects.py and findings/touches.py. */
enum Effect {
    READ_ATTRIBUTE, WRITE_ATTRIBUTE, DELETE_ATTRIBUTE, GET, GET_OR_FILL, CONTAINS, SET, ADD, DELETE, REMOVE,
    MOVE, SIZE, READ_ALL, ITERATE, APPEND, POP, MERGE, REARRANGE, SORT, OPAQUE_CALL,
};
enum Hook {
    HOOK_LOAD, HOOK_STORE, HOOK_DELETE, HOOK_AUGMENT, HOOK_METHOD, HOOK_CALL, HOOK_LOAD_ITEM, HOOK_STORE_ITEM,
    HOOK_AUGMENT_ITEM, HOOK_CONTAINS, HOOK_TRUTH, HOOK_OPERAND, HOOK_ITERATE, HOOK_IN_PLACE, HOOK_LOAD_GLOBAL,
    HOOK_STORE_GLOBAL, HOOK_DELETE_GLOBAL, HOOK_LOAD_CELL, HOOK_STORE_CELL, HOOK_DELETE_CELL,
    HOOK_NAMESPACE, HOOK_ENTER,
};
enum Tag {
    FEEDS = 1 << 0, UPDATES = 1 << 1, RETURNED = 1 << 2, HANDED = 1 << 3, RELAYS = 1 << 4, CHECKS = 1 << 5,
    PICKS = 1 << 6, DEREFERENCES = 1 << 7, FILLS = 1 << 8, CLEARS = 1 << 9, EMPTIES = 1 << 10,
    ITERATES = 1 << 11, FRESH = 1 << 12, BORROWED = 1 << 13, AT_ONCE = 1 << 14, CHANGES = 1 << 15, RELAYED = 1 << 16,
    DISCARDS = 1 << 17, PUBLISHES = 1 << 18, UNFINISHED = 1 << 19, FINISHES = 1 << 20, OPERATES = 1 << 21,
};
enum Extent {
    READS_SHAPE = 1 << 0, READS_ITEMS = 1 << 1, WRITES_ITEMS = 1 << 2, WRITES_AN_ITEM = 1 << 3,
    INSERTS = 1 << 4, REMOVES = 1 << 5, REORDERS = 1 << 6,
};
enum Mark { MARK_NONE, MARK_CHECKED, MARK_BORROWED, MARK_BOOKKEEPING, MARK_QUEUE, MARK_CONDITION, MARK_WAITER, MARK_DETOUR };

#define READ_EFFECTS (1 << READ_ATTRIBUTE | 1 << GET | 1 << CONTAINS | 1 << SIZE | 1 << READ_ALL | 1 << ITERATE)
#define RESHAPES (INSERTS | REMOVES | REORDERS)
#define WRITES (WRITES_ITEMS | WRITES_AN_ITEM | RESHAPES)

/* lookups.c */

enum Name {
    GETITEM, SETITEM, DELITEM, CONTAINS_METHOD, LEN, BOOL, ITER, MISSING, IADD, IOR, SETATTR, TZINFO, MODULE_NAME, DICT, ITEM,
    OBJ, BASE, CTYPES_BASE, NIN, INIT, MAXSIZE, QUEUE, MUTEX, PUT_CALL, PUT_HOOK, GET_HOOK, FSPATH, NAMES,
};
extern PyObject *interned[NAMES];
int lookups_init(void);
PyObject *dict_lookup(PyObject *dict, PyObject *name); /* a new reference or NULL; sets no error */

#define ORDINARY_VERSIONS 4096
extern atomic_uint ordinary_versions[ORDINARY_VERSIONS]; /* of classes whose keys are all strings */
bool find_odd_keys(PyTypeObject *type);
PyObject *look_past_odd_keys(PyTypeObject *type, PyObject *name);

static inline bool has_odd_keys(PyTypeObject *type)
{
    unsigned int version = type->tp_version_tag;
    bool seen = version && RELAXED(ordinary_versions[version % ORDINARY_VERSIONS]) == version;
    return !seen && !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) && find_odd_keys(type);
}

/* A new reference to what `type` or a base defines under `name`, or NULL. Runs no Python code. */
static inline PyObject *type_lookup(PyTypeObject *type, PyObject *name)
{
    if (has_odd_keys(type))
        return look_past_odd_keys(type, name);
#if PY_VERSION_HEX >= 0x030D0000
    return _PyType_LookupRef(type, name);
#else
    return Py_XNewRef(_PyType_Lookup(type, name));
#endif
}

/* sites.c */

typedef struct {
    PyObject_HEAD
    int hook, tags, line;
    uint64_t key; /* of `name` */
    _Atomic uint64_t verdict; /* what `name` was on the last type seen here; see `remember` */
    PyObject *name, *text, *file;
    atomic_schar suspends; /* whether its code is a generator's or a coroutine's; -1 until it has run */
    uint32_t filter_epoch; /* The rest is filter.c's. */
    uint8_t treatment;
    uint64_t logged_entry;
} Site;

/* A type's version changes whenever it or a base does, so a lookup on it can be remembered. */
static inline int remembered(Site *site, PyTypeObject *type)
{
    uint64_t verdict = RELAXED(site->verdict);
    return verdict >> 8 == type->tp_version_tag ? verdict & 0xFF : 0;
}

static inline void remember(Site *site, unsigned int version, int verdict)
{
    if (version)
        SET_RELAXED(site->verdict, (uint64_t)version << 8 | verdict);
}

/* gate.c */

extern atomic_bool detecting; /* the detector is started */
extern atomic_bool recording; /* and a race is possible just now */
extern atomic_bool observing;
int gate_init(PyObject *module);
void set_observer(PyObject *callback, bool writes_only);
bool observes_only_writes(void);
void update_gate(void);
void share_between_threads(PyObject *constant);
int notify(Site *site, PyObject *target, PyObject *key, int effect);

/* unknown_calls.c */

#define MAX_PYTHON_DEPTH 250 /* frames, beyond which no stand-in calls Python */
extern atomic_bool following_calls;
void observe_calls(PyObject *callback);
bool is_unknown(PyObject *callable);
PyObject *before_call(Site *site, PyObject *callable, PyObject *receiver, PyObject *const *args, Py_ssize_t count);
PyObject *after_call(PyObject *after, PyObject *result);
int notify_operands(Site *site, PyObject *const *operands, Py_ssize_t count);
int notify_manager(Site *site, PyObject *manager);
int notify_if_in_c(Site *site, PyObject *object, bool writes);
int notify_store_in_c(Site *site, PyObject *object);
bool is_namespace(PyObject *object); /* a class of Python's, a module or a function */
int notify_field(Site *site, PyObject *object);
PyObject *through_weak_proxy(Site *site, PyObject *object);
PyObject *weak_referent(PyObject *reference);

/* events.c */

int events_init(void);
void emit(PyObject *event);
bool has_events(void);
PyObject *drain_events(void);
bool first_report(uint64_t signature);
void forget_reports(void);

typedef struct {
    atomic_long watched, items_forgotten, threads_merged, nestings_dropped, deep_calls, internal_errors;
} Statistics;
extern Statistics statistics;

/* filter.c */

extern THREAD_LOCAL bool filtering;
extern const Native *native;
int find_native(void);
PyObject *new_filtered(PyObject *observer);
int begin_filter(PyObject *classifier, PyObject *stretch_callback, bool reclassify);
int hides(Site *site, PyObject *target, PyObject *key, int effect);
typedef struct { PyObject *object; bool writes; } Use; /* by a call, whose write is only assumed */
int hides_uses(Site *site, const Use *uses, int count);
void hide_use(Site *site, Use use);
PyObject *end_filter(void);
void order_in_filter(int number, int mode);
void touch_in_filter(PyObject *object, bool writes);
void forget_in_filter(PyObject *object);
void switch_in_filter(uint32_t thread);
void expose_namespace(PyObject *object);
void show_accesses(int count);
uint64_t hidden_progress(void);
int hides_at_once(Site *site, PyObject *target, PyObject *key, int effect);

/* hidden_calls.c */

/* It mirrors `Sort` in explorer/uninstrumented/footprints.py. */
enum TypeSort {
    SORT_UNCHANGING, SORT_TUPLE, SORT_CONTAINER, SORT_VIEW, SORT_ITERATOR, SORT_CALLER, SORT_PROXY, SORT_INSTANCE, SORT_OPAQUE,
    SORT_NAMESPACE,
};
void describe_calls(PyObject *readers, PyObject *sort_of);
PyObject *hide_call(Site *site, PyObject *callable, PyObject *receiver, PyObject *const *args, Py_ssize_t count);
PyObject *after_hidden_call(PyObject *written);

/* steps.c, lock_steps.c, stack_state.c */

PyObject *new_fast_steps(PyObject *parts);
PyObject *new_lock_step(const char *action, PyObject *fields);
PyObject *new_free_test(PyObject *test_and_ids);
PyObject *running_code(int depth); /* borrowed */
PyObject *identity_in_loop(PyObject *value);
PyObject *local_state(PyFrameObject *innermost, int depth, PyObject *skipped_folder);
PyObject *innermost_in(PyObject *tables, PyObject *make_table);

/* clocks.c */

/* `hard` counts synchronisation alone; `soft` also the writes that racy reads saw. */
typedef struct { uint64_t hard, soft; } Known;
typedef struct {
    atomic_int references;
    uint16_t size, height; /* A leaf has a size, and a branch a height. */
    uint64_t latest;       /* of all its times */
    Known of[];            /* in a branch, pointers to its parts */
} Clock;

/* Every time up to this one is ordered before whatever happens now. */
extern _Atomic uint64_t floor_time;

Known known_in_branch(const Clock *branch, uint32_t slot);
static inline Known known(const Clock *clock, uint32_t slot)
{
    if (clock && slot < clock->size)
        return clock->of[slot];
    return clock && clock->height ? known_in_branch(clock, slot) : (Known){0, 0};
}
Clock *clock_share(Clock *clock);
void clock_drop(Clock *clock);
void clock_join(Clock **into, Clock *from, bool hard);
void clock_advance(Clock **clock, uint32_t slot, uint64_t time, bool hard);

/* threads.c */

#define MAX_HELD 16
#define CONTEXT_CACHE 256

typedef struct { void *lock; uint64_t serial; uint32_t context, depth; bool shared, loose; } Held;
typedef struct { uint64_t hash; uint32_t context; } CachedContext;

#define STACK_DEPTH 8
/* The frames below the one that last asked for its context, and where each of them stood. */
typedef struct { void *frames[STACK_DEPTH - 1]; const void *instructions[STACK_DEPTH - 1]; uint64_t hash; } Callers;

typedef struct Repeats Repeats;
typedef struct TaskLog TaskLog;

typedef struct Thread {
    PyObject_HEAD
    PyObject *info;
    uint32_t slot;
    uint64_t serial;
    _Atomic uint64_t time;
    uint64_t last_access, released;
    Clock *clock; /* what it knows of other threads */
    PyObject *loader, *spare_proxy;
    bool counted, ended;
    struct Thread *next, *previous; /* among the live ones */
    Spin held_lock;
    int held_count;
    Held held[MAX_HELD];
    _Atomic uint64_t held_hash;
    _Atomic(void *) awaited;
    CachedContext *contexts;
    uint32_t contexts_generation, context_misses;
    Callers callers;
    Spin repeats_lock;
    Repeats *repeats;
    TaskLog *tasks;
} Thread;

extern PyTypeObject ThreadType;
Thread *this_thread(void); /* NULL once it has ended */
static inline bool is_up_to_date(Thread *thread) { return RELAXED(thread->time) > RELAXED(floor_time) && !thread->ended; }
Thread *known_thread(void); /* NULL also where `this_thread` would make one */
void count_thread(Thread *thread);
void join_thread(Thread *ended);
void rest(void);
void publish(Thread *thread, Clock **channel);
uint64_t slot_time(uint32_t slot);
bool in_finished_import(uint32_t slot, uint64_t time);
uint64_t begin_import(void);
void end_import(uint64_t began);
void forget_history(void);
void settle_threads(bool nothing_to_report);
void threads_after_fork(void);
void reconsider_recording(void);
void count_loops(int change);
extern atomic_bool threads_may_race; /* or else only event loops keep `recording` on */
void drop_from_holders(void *lock);
PyObject *list_threads(void);

/* frames.c */

int frames_init(void);
int set_code_mark(PyObject *code, int mark);
int code_mark(PyObject *code);
bool called_from_checked_code(void);
int lock_user(bool *waiter);
bool is_a_tracers_call(PyThreadState *state);
PyObject *innermost_checked_globals(void);
int python_depth(void);
bool frame_may_suspend(void);
PyObject *frame_cell(PyObject *name);
uint32_t current_context(Thread *thread, Site *site);
uint32_t context_with_source(Thread *thread, uint32_t write, uint32_t read);
Site *site_of(uint32_t number);
uint32_t source_of(uint32_t number);
PyObject *describe_context(uint32_t number);
void trim_contexts(void);

/* layouts.c */

#define MAX_RANK 6
typedef struct { Py_ssize_t count, stride; } Axis;
/* Runs of bytes, repeated along each axis. `start` counts from the owner's first byte, and strides ascend. */
typedef struct { Py_ssize_t start, run, rank; Axis axes[MAX_RANK]; } Layout;
typedef struct {
    PyObject *owner;  /* borrowed */
    Py_ssize_t item_size; /* of the owner */
    Py_ssize_t index; /* if it is just one of the owner's items; else -1 */
    int rank;
    bool is_one_item;
    Layout layout;
} Selection;
enum { NO_ITEMS, KNOWN_ITEMS, UNKNOWN_ITEMS };

extern PyTypeObject *numpy_array_type;
bool is_array_type(PyTypeObject *type);
static inline bool has_buffer(PyObject *object) { return Py_TYPE(object)->tp_as_buffer && Py_TYPE(object)->tp_as_buffer->bf_getbuffer; }
static inline bool is_array(PyObject *object) { return has_buffer(object) && !PyBytes_Check(object) && is_array_type(Py_TYPE(object)); }
static inline bool is_numpy_array(PyObject *object) { return numpy_array_type && PyObject_TypeCheck(object, numpy_array_type); }
PyObject *base_of(PyObject *view);
bool is_record(PyObject *object);
PyObject *owner_of(PyObject *array);
int select_in(PyObject *array, PyObject *key, Selection *selection);
Py_ssize_t end_of(const Layout *layout);
bool overlap(const Layout *first, const Layout *second);

/* table.c */

typedef struct Regions Regions;

typedef struct {
    uint64_t time : 40, extent : 8, tags : 16;
    uint32_t slot : 20, item : 12; /* see ANY_ITEM */
    uint32_t context : 31, repeated : 1;
} Record;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "`set_record` lays the bit-fields out");

/* In two whole words: the processor stalls on a load of what was just stored field by field. */
static inline void set_record(Record *record, uint64_t time, int extent, int tags, uint32_t slot, int item, uint32_t context, bool repeated)
{
    uint64_t first = time | (uint64_t)extent << 40 | (uint64_t)tags << 48;
    uint64_t second = slot | (uint64_t)item << 20 | (uint64_t)context << 32 | (uint64_t)repeated << 63;
    memcpy(record, &first, sizeof first);
    memcpy((char *)record + sizeof first, &second, sizeof second);
}

/* A record's `item` is one of these, or else a digest of the key or value that it concerns. */
#define ANY_ITEM 0
#define ITEM_WITH_OWN_CELL 1
#define THROUGH_NAMESPACE 2 /* for an attribute, which has no digest */

#define HEADER 1 /* the key of a container's size and order; 0 marks an unused cell */
static inline uint64_t cell_key(uint64_t hash) { return mix(hash + 0x51ED27) | 2; }

typedef struct {
    uint64_t key;
    Clock *published; /* what the last writer knew; for a channel, what was released into it */
    uint32_t count;
    uint32_t capacity : 30, raced : 1, channel : 1;
    union {
        Record few[2];
        Record *many;
        /* The last release is kept beside `published`, which can then be its thread's clock and not a copy. */
        struct { uint64_t unreceived, released_at; uint32_t released_by; };
    };
} Cell;

/* A racy read that a later write may turn out to depend on. */
typedef struct { uint64_t key; Record read, conflicting; } Suspicion;

/* An object that may have died: it is alive while the shadow at its address has this serial. */
typedef struct { PyObject *object, *name; uint64_t serial; } Owner;

typedef struct {
    Suspicion *suspicions;
    uint32_t suspicion_count;
    uint64_t raced_at;
    PyObject *label;
    uint64_t reshapes;
    Record last_reshape;
    Owner owner; /* of a `__dict__` */
    Regions *regions;
} Rare;

typedef struct {
    Cell *cells;
    Rare *rare;
    uint32_t count, capacity;
    uint64_t serial : 60, watched : 1, deep : 1, held : 1, adopted : 1;
    uint64_t born : 40, creator : 20, is_owner : 1;
} Shadow;

static inline Record *records_of(Cell *cell) { return cell->capacity ? cell->many : cell->few; }
int table_init(void);
Shadow *open_shadow(PyObject *object); /* locked; NULL if the object's death cannot be seen */
Shadow *open_existing_shadow(PyObject *object);
void close_shadow(PyObject *object);
Cell *find_cell(Shadow *shadow, uint64_t key);
Cell *need_cell(Shadow *shadow, PyObject *object, uint64_t key);
void drop_item_cells(Shadow *shadow, PyObject *object);
Rare *need_rare(Shadow *shadow);
uint64_t identity_of(PyObject *object);
bool watch_object(PyObject *object, PyObject *label, bool deep);
long count_shadows(void);
void watch_class(PyObject *type, PyObject *label, bool deep);
void forget_object(PyObject *object);

/* regions.c */

typedef void (*CellVisitor)(void *context, Cell *cell);
uint64_t cell_of(const Selection *selection);
void add_region(Shadow *shadow, const Selection *selection, uint64_t key);
void drop_regions_without_cells(Shadow *shadow);
void free_regions(Regions *regions);
bool note_use(Shadow *shadow, Thread *thread, const Layout *layout, bool writes, PyObject **unknown_call);
void visit_overlapping(Shadow *shadow, const Selection *selection, CellVisitor visit, void *context);

/* dealloc.c */

extern PyObject *untracked_types, *by_address;
bool sees_deaths_of(PyTypeObject *type);
int deaths_init(void);
PyTypeObject *nearest_c_base(PyTypeObject *type);
void note_untracked(PyTypeObject *type);
bool report_deaths_of(PyTypeObject *type);

/* check.c */

enum Sort { AN_ATTRIBUTE, A_GLOBAL, A_CELL, AN_ITEM, AN_ELEMENT }; /* the last only in reports: an item of a sequence */

/* Packed tightly, since each hook clears one. */
typedef struct {
    Site *site;
    PyObject *object, *key; /* the key only names the location */
    uint64_t cell;          /* 0 if no single item or variable is touched */
    int tags;
    uint16_t item;
    uint8_t sort, cell_extent, header_extent;
    bool sees_value, vague_key; /* an equal key may have another cell */
    bool deep;
    PyObject *label; /* a result, like `deep`: set if the object is watched, and alive as long as it is */
    uint64_t *reshapes; /* for a loop: the container's count at the previous step */
    const Owner *owner; /* set if `object` was reached through its `__dict__` */
    const Selection *selection; /* set if `object` is a buffer */
} Access;

#define READ_TAGS (FEEDS | RETURNED | CHECKS | PICKS | DEREFERENCES | FILLS | CLEARS | ITERATES | CHANGES)
#define WRITE_TAGS (UPDATES | HANDED | RELAYS | CHECKS | PICKS | CLEARS | EMPTIES | FRESH)
void record_access(Thread *thread, Access *access, bool repeatable);

/* short_paths.c */

void check_access(Access *access);
bool read_again(Site *site, PyObject *object, uint64_t cell, int tags, int extent);

/* descriptions.c */

PyObject *describe_record(const Record *record);
int reported_sort(const Access *access);
PyObject *name_owner(const Access *access);
PyObject *shown_key(const Access *access); /* borrowed */

/* trace.c; the kinds mirror solve/predict/log.py */

enum Logged {
    LOG_ACCESS, LOG_SIGNAL, LOG_WAIT, LOG_SEND, LOG_RECEIVE, LOG_GIVE, LOG_TAKE, LOG_HOLD, LOG_UNHOLD, LOG_PROBE,
    LOG_START, LOG_IMPORTED, LOG_ALL_ORDERED,
};
extern atomic_bool tracing;
void log_step(int kind, PyObject *object, uint64_t number, uint32_t context);
void log_access(Thread *thread, const Access *access, uint64_t serial, uint64_t cell, int header_extent, const Record *record);
bool log_join(void);
PyObject *take_log(Py_ssize_t room);
#define LOG(...) (__builtin_expect(RELAXED(tracing), 0) ? log_step(__VA_ARGS__) : (void)0)

/* repeats.c */

bool repeat_read(Thread *thread, Site *site, PyObject *object, uint64_t cell, int tags, int extent);
void expect_repeats(Thread *thread, PyObject *object, uint64_t cell, const Record *record);
void recall_from(Thread *reader, PyObject *object, uint64_t cell, Record *record);
void prefetch_repeat(Thread *thread, PyObject *object);
void drop_repeats(Thread *thread, bool keep_times);
void recall(PyObject *object, uint64_t cell, Record *record); /* in threads.c, which finds the reader */

/* tasks.c */

void run_task(uintptr_t task, uint32_t name);
void check_task_access(Thread *thread, const Access *access);
uint64_t check_suspended_loop(Site *site, PyObject *container, uint64_t before);

/* channels.c */

void channel_release(PyObject *object, uint64_t key, bool counted);
bool channel_acquire(PyObject *object, uint64_t key, bool counted);
bool has_channel(PyObject *object, uint64_t key);
void give_permits(PyObject *object, uint64_t count);
void take_permit(PyObject *object, uint64_t remaining);
void hold_lock(PyObject *lock, bool could_deadlock, bool shared, uint32_t depth);
void unhold_lock(PyObject *lock, bool wholly, bool by_any_thread);
void remove_held(Thread *thread, int index);
void reset_nestings(void);
PyObject *new_lock_handler(PyObject *real, const char *action);
extern PyTypeObject LockHandlerType;
#define LOCK_CHANNEL 0

/* queues.c */

bool is_plain_queue(PyObject *queue, PyObject *call);
PyObject *before_put(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *after_get(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* keys.c */

uint64_t fingerprint(PyObject *key, bool *exact);

/* containers.c */

enum Family { NOT_A_CONTAINER, MAPPING, MEMBERS, SEQUENCE };

typedef struct Action {
    PyObject *(*run)(struct Action *);
    PyObject *callable, *first, *second, *third;
    PyObject *const *args;
    size_t nargs;
    PyObject *kwnames;
    binaryfunc in_place;
    int dropped_tags;
    bool takes_buffer; /* is known to, so that it is watched even where other calls are not */
    bool toggles; /* may change a set and not its size */
} Action;

extern PyObject *container_types, *view_types, *adapter_types, *queue_types;
int containers_init(void);
bool is_one_of(PyTypeObject *type, PyObject *types);
int family_of(PyObject *object);
static inline bool is_mapping_proxy(PyObject *object) { return Py_IS_TYPE(object, &PyDictProxy_Type); }
static inline bool is_packed(PyObject *object) { return has_buffer(object) && family_of(object); } /* a bytearray or an array */
Py_ssize_t size_of(PyObject *container);
bool is_native(PyObject *container, PyObject *method);
bool changes_in_place(PyObject *object, PyObject *method);
static inline int tags_of_step(const Site *site) { return ITERATES | (site->tags & (FRESH | FEEDS)); }
void record_read(Site *site, PyObject *container, int effect, bool keys_only, uint64_t *reshapes);
PyObject *operate(Site *site, int effect, PyObject *container, PyObject *key, PyObject *source, Action *action);
int foresee_change(Site *site, PyObject *container, PyObject *source);

/* arrays.c */

enum { STORED_VALUE = 1, OUTPUT, FIRST_OPERAND = 5 }; /* as in findings/touches.py */
extern atomic_bool watching_arrays;
extern PyObject *unchecked_array_calls;
static inline bool sees_calls(void) { return RELAXED(following_calls) || RELAXED(watching_arrays); }
void watch_arrays(PyObject *hook, Site *site);
void watch_numpy(PyTypeObject *array_type, PyTypeObject *ufunc_type, bool enabled);
void touch_array(Site *site, PyObject *array, PyObject *key, bool writes, int tags, int position);
void pass_array(PyObject *array, PyObject *name);
void note_unchecked_call(PyObject *name);
static inline bool is_flat_iterator(PyObject *object) { return numpy_array_type && Py_TYPE(object)->tp_iternext && strcmp(Py_TYPE(object)->tp_name, "numpy.flatiter") == 0; }
static inline bool has_array_items(PyObject *object) { return is_array(object) || is_flat_iterator(object); }
static inline bool has_array_fields(PyObject *object) { return is_array(object) && (is_numpy_array(object) || is_record(object)); }
PyObject *use_items(Site *site, Action *action);
PyObject *before_array_call(Site *site, const Action *call);
PyObject *after_hook(PyObject *after, PyObject *result);

/* sources.c */

typedef struct { PyObject **of; int room, count; } Referents; /* strong references */
int add_referent(PyObject *referent, Referents *referents); /* returns whether there is no more room */
void list_referents(PyObject *object, Referents *referents);
void release_referents(Referents *referents);

#define MAX_SOURCES 4
typedef struct {
    int count, cursor_count;
    bool calls_back, calls_c, keys_only[MAX_SOURCES];
    PyObject *of[MAX_SOURCES];
    PyObject *cursors[MAX_SOURCES]; /* For observers only: the iterators that another thread may hold too. */
} Sources;

PyObject *container_behind(PyObject *view);
void find_sources(PyObject *iterable, Sources *sources);
void release_sources(Sources *sources);
int notify_source(Site *site, PyObject *source, int effect);
int read_through(Site *site, PyObject *iterable, int effect, bool values_too);

/* attributes.c */

typedef struct { PyObject *object, *name; uint64_t key; int sort; bool class_too, plain; } Place;

/* Or any other descriptor that an attribute of the object's own can stand in for. */
static inline bool is_cached_property(const Place *place) { return !place->plain && !PyType_Check(place->object); }

/* What `locate_at` remembers at a site. */
enum { KNOWN = 1, STORED = 2, PLAIN = 4, CLASS_TOO = 8, OWN_ATTRIBUTE = KNOWN | STORED | PLAIN };

extern PyObject *adopt_callback;
bool locate(PyObject *object, PyObject *name, uint64_t key, bool writes, Place *place);
bool locate_at(Site *site, PyObject *object, Place *place);
bool has_dict(PyTypeObject *type);
bool has_python_setattr(PyObject *object);
int notify_code_write(Site *site, PyObject *object, PyObject *name, int effect);
int notify_place(Site *site, const Place *place, int effect);
void record_place(Site *site, const Place *place, int effect, int dropped_tags);
void adopt(PyObject *value, PyObject *label, PyObject *name, bool deep);
void link_namespace(PyObject *object);
PyObject *variable_hook(Site *site, PyObject *value);

/* implicit_stores.c */

uint64_t time_now(void); /* 0 while nothing is recorded */
void pass_through_cache(PyObject *holder, uint64_t key, uint64_t began);
void order_cached_results(PyTypeObject *cache_type);
bool may_store_unseen(Site *site, PyObject *object, bool stored);
bool holds_itself(const Place *place, PyObject *value);

/* calls.c */

/* See `describe_operation` in _core.pyi. */
typedef struct { void *identity; int effect, subject, key, reads; PyObject *keyword, *method; } Operation;

int describe_operation(PyObject *function, Operation operation);
const Operation *operation_of(PyObject *callable);
PyObject *call_operation(Site *site, const Operation *operation, PyObject *callable, PyObject *receiver,
                         PyObject *const *args, size_t nargs, PyObject *kwnames);
PyObject *argument_at(Py_ssize_t position, PyObject *keyword, PyObject *const *args, size_t nargs, PyObject *kwnames);
PyObject *call_with_first(PyObject *callable, PyObject *first, PyObject *const *args, size_t nargs,
                          PyObject *kwnames);
bool is_immutable(PyObject *object);

/* proxies.c, loops.c, sites.c */

extern PyTypeObject SiteType, ProxyType, StepperType, LoaderType;
int sites_init(void);
int before_in_place(Site *site, PyObject *target, PyObject *source);
PyObject *new_loader(Site *site, PyObject *target, const Place *place);
int before_store(Site *site, PyObject *object, const Place *place, int effect, int dropped_tags);
bool is_opaque(PyObject *receiver);
bool is_opaque_method(PyObject *callable);
PyObject *new_proxy(Site *site, PyObject *target);
PyObject *new_call_proxy(Site *site, PyObject *callable, PyObject *receiver, const Operation *operation);
int loops_init(void);
PyObject *new_stepper(Site *site, PyObject *iterable);

/* crashes.c */

void explain_crashes(int descriptor, const char *folder, const char *activity, const char *option);

/* intercept.c */

extern PyTypeObject AroundType;
PyObject *intercept(PyObject *builtin, PyObject *handler);
PyObject *new_around(PyObject *function, PyObject *before, PyObject *after, bool always, bool is_thread);

#endif
