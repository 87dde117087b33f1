/* Lets a thread skip a read that it has recorded already, if nobody has written there since.
 *
 * Most reads are such repeats. The test needs no lock and no shadow: a location's version, kept in a
 * table by hash, goes into a stamp that the thread keeps in a table of its own.
 */
#include "core.h"

#define VERSIONS (1 << 14)
#define FIRST_STAMPS 512
#define MOST_STAMPS (1 << 15)

static atomic_uint versions[VERSIONS];

static inline atomic_uint *version_of(PyObject *object, uint64_t cell)
{
    return &versions[(((uintptr_t)object >> 4) + cell) % VERSIONS];
}

/* A container has one version, under the cell 0. */
void note_change(PyObject *object, uint64_t cell)
{
    atomic_uint *version = version_of(object, cell);
    atomic_store_explicit(version, RELAXED(*version) + 1, memory_order_release);
}

/* 0 for a read that must always be recorded. */
uint64_t stamp_of(const Thread *thread, const Access *access, uint64_t **place)
{
    if (!thread->stamps || access->tags & (FEEDS | RETURNED))
        return 0;
    uint64_t version = atomic_load_explicit(version_of(access->object, access->sort == AN_ITEM ? 0 : access->cell), memory_order_acquire);
    uint64_t what = mix((uintptr_t)access->object + access->cell + ((uint64_t)(access->item << 22 | access->tags << 8 | access->header_extent) << 30));
    *place = &thread->stamps[what & (thread->stamp_count - 1)];
    /* A plain read may keep an earlier time than it had. That can only hide a warning, behind a racy flag. */
    uint64_t time = access->tags ? RELAXED(thread->time) : thread->released;
    return (what + (version << 32) + time * 0x9E3779B97F4A7C15u) | 1;
}

/* The table grows with the thread's use, so that short-lived threads stay cheap. */
void count_miss(Thread *thread)
{
    if (thread->stamp_count == MOST_STAMPS || ++thread->misses < Py_MAX(FIRST_STAMPS, 4 * thread->stamp_count))
        return;
    free(thread->stamps);
    thread->stamp_count = Py_MAX(FIRST_STAMPS, 4 * thread->stamp_count);
    thread->stamps = zeroed(thread->stamp_count * sizeof *thread->stamps);
}
