/* Vector clocks, shared until one holder changes its own. NULL is the clock that knows nothing. */
#include "core.h"

#define WORTH_SHARING 32

_Atomic uint64_t floor_time;

Clock *clock_share(Clock *clock)
{
    if (clock) {
#ifdef Py_GIL_DISABLED
        atomic_fetch_add_explicit(&clock->references, 1, memory_order_relaxed);
#else
        SET_RELAXED(clock->references, RELAXED(clock->references) + 1);
#endif
    }
    return clock;
}

void clock_drop(Clock *clock)
{
    if (!clock)
        return;
#ifdef Py_GIL_DISABLED
    int before = atomic_fetch_sub_explicit(&clock->references, 1, memory_order_acq_rel);
#else
    int before = RELAXED(clock->references);
    SET_RELAXED(clock->references, before - 1);
#endif
    if (before == 1)
        free(clock);
}

static uint32_t size_above_floor(const Clock *clock)
{
    uint64_t floor = RELAXED(floor_time);
    uint32_t size = clock ? clock->size : 0;
    while (size && clock->of[size - 1].soft <= floor)
        size--;
    return size;
}

static Clock *make_writable(Clock **clock, uint32_t size)
{
    Clock *old = *clock;
    if (old && old->size >= size && atomic_load_explicit(&old->references, memory_order_acquire) == 1)
        return old;
    uint32_t kept = size_above_floor(old);
    if (size < kept)
        size = kept;
    Clock *copy = resize(NULL, sizeof(Clock) + size * sizeof(Known));
    atomic_init(&copy->references, 1);
    copy->size = size;
    if (kept)
        memcpy(copy->of, old->of, kept * sizeof(Known));
    memset(copy->of + kept, 0, (size - kept) * sizeof(Known));
    clock_drop(old);
    return *clock = copy;
}

static bool covers(const Clock *clock, const Clock *other)
{
    for (uint32_t slot = size_above_floor(other); slot--;)
        if (other->of[slot].hard > known(clock, slot).hard || other->of[slot].soft > known(clock, slot).soft)
            return false;
    return true;
}

void clock_join(Clock **into, Clock *from, bool hard)
{
    uint32_t size = size_above_floor(from), slot = 0;
    /* Most joins bring no news, and must not cost a copy. */
    for (; slot < size; slot++) {
        Known ours = known(*into, slot), theirs = from->of[slot];
        if (theirs.soft > ours.soft || (hard && theirs.hard > ours.hard))
            break;
    }
    if (slot == size)
        return;
    /* Thousands of threads that leave one barrier need one clock between them. */
    if (hard && size > WORTH_SHARING && covers(from, *into)) {
        clock_drop(*into);
        *into = clock_share(from);
        return;
    }
    Known *ours = make_writable(into, size)->of;
    for (; slot < size; slot++) {
        ours[slot].soft = Py_MAX(ours[slot].soft, from->of[slot].soft);
        if (hard)
            ours[slot].hard = Py_MAX(ours[slot].hard, from->of[slot].hard);
    }
}

void clock_advance(Clock **clock, uint32_t slot, uint64_t time, bool hard)
{
    Known before = known(*clock, slot);
    if (time <= (hard ? before.hard : before.soft))
        return;
    Known *entry = &make_writable(clock, slot + 1)->of[slot];
    entry->soft = Py_MAX(entry->soft, time);
    if (hard)
        entry->hard = time;
}
