/* Atomics, locks, memory and macros: what the core needs that has nothing to do with races. */
#ifndef RACECHECK_BASICS_H
#define RACECHECK_BASICS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <structmember.h>

#define RELAXED(variable) atomic_load_explicit(&(variable), memory_order_relaxed)
#define SET_RELAXED(variable, value) atomic_store_explicit(&(variable), (value), memory_order_relaxed)

#ifdef __GLIBC__
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#else
#define THREAD_LOCAL _Thread_local
#endif

typedef atomic_bool Spin;
#ifdef Py_GIL_DISABLED
#include <sched.h>
static inline void spin_lock(Spin *lock)
{
    while (atomic_exchange_explicit(lock, true, memory_order_acquire))
        for (int tries = 0; RELAXED(*lock); tries++)
            if (tries > 200)
                sched_yield();
}
static inline void spin_unlock(Spin *lock) { atomic_store_explicit(lock, false, memory_order_release); }
#define WITH_LOCKED(object, statement) do { Py_BEGIN_CRITICAL_SECTION(object); statement; Py_END_CRITICAL_SECTION(); } while (0)
#else
#define WITH_LOCKED(object, statement) statement
static inline void spin_lock(Spin *lock) { (void)lock; }
static inline void spin_unlock(Spin *lock) { (void)lock; }
#endif

static inline uint64_t mix(uint64_t value)
{
    value = (value ^ (value >> 32)) * 0x9E3779B97F4A7C15u;
    return value ^ (value >> 29);
}

static inline void *resize(void *block, size_t bytes)
{
    if (!(block = realloc(block, bytes)))
        Py_FatalError("racecheck is out of memory");
    return block;
}

static inline void *zeroed(size_t bytes) { return memset(resize(NULL, bytes), 0, bytes); }

/* Makes room for one more element in an array that doubles at each power of two. */
#define MAKE_ROOM(array, count) \
    if (((count) & ((count) - 1)) == 0) \
    (array) = resize((array), ((count) ? 2 * (size_t)(count) : 1) * sizeof *(array))

/* For tables of numbered functions: expands `X(row, column)` 128 times. */
#define ROW(X, r) X(r, 0) X(r, 1) X(r, 2) X(r, 3) X(r, 4) X(r, 5) X(r, 6) X(r, 7)
#define GRID(X) \
    ROW(X, 0) ROW(X, 1) ROW(X, 2) ROW(X, 3) ROW(X, 4) ROW(X, 5) ROW(X, 6) ROW(X, 7) \
    ROW(X, 8) ROW(X, 9) ROW(X, 10) ROW(X, 11) ROW(X, 12) ROW(X, 13) ROW(X, 14) ROW(X, 15)
#define GRID_SIZE 128

/* Brackets work that must not disturb an exception on its way out. */
#define SAVE_ERROR \
    PyObject *saved_type, *saved_value, *saved_traceback; \
    PyErr_Fetch(&saved_type, &saved_value, &saved_traceback)
#define RESTORE_ERROR PyErr_Restore(saved_type, saved_value, saved_traceback)

#endif
