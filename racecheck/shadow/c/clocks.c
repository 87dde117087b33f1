/* Vector clocks, shared until one holder changes its own. NULL is the clock that knows nothing.
 *
 * A clock of many slots is a tree of smaller clocks, each shared in the same way. Thousands of threads
 * that take one lock in turn then differ in a few leaves, and need not have a vector each.
 */
#include "core.h"

#define PART_BITS 5
#define PARTS (1u << PART_BITS) /* of a branch, and the most slots in a leaf */

_Atomic uint64_t floor_time;

static inline Clock **parts_of(const Clock *branch) { return (Clock **)branch->of; }
static inline uint32_t slots_at(int height) { return PARTS << (PART_BITS * height); }
static inline bool is_spent(const Clock *clock) { return !clock || clock->latest <= RELAXED(floor_time); }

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

static Py_NO_INLINE void free_clock(Clock *clock)
{
    for (uint32_t index = 0; clock->height && index < PARTS; index++)
        clock_drop(parts_of(clock)[index]);
    free(clock);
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
        free_clock(clock);
}

Py_NO_INLINE Known known_in_branch(const Clock *branch, uint32_t slot)
{
    int bits = PART_BITS * branch->height;
    return slot >> bits < PARTS ? known(parts_of(branch)[slot >> bits], slot & ((1u << bits) - 1)) : (Known){0, 0};
}

static Py_NO_INLINE Clock *copy_clock(Clock *old, int height, uint32_t size)
{
    size_t bytes = height ? PARTS * sizeof(Clock *) : size * sizeof(Known);
    Clock *copy = resize(NULL, sizeof(Clock) + bytes);
    atomic_init(&copy->references, 1);
    copy->size = height ? 0 : size;
    copy->height = height;
    copy->latest = old ? old->latest : 0;
    memset(copy->of, 0, bytes);
    if (old && old->height < height)
        parts_of(copy)[0] = clock_share(old);
    else if (old && height)
        for (uint32_t index = 0; index < PARTS; index++)
            parts_of(copy)[index] = clock_share(parts_of(old)[index]);
    else if (old)
        memcpy(copy->of, old->of, old->size * sizeof(Known));
    return copy;
}

/* The result is at least that high and, if it is a leaf, that long. Its parts may still be shared. */
static inline Clock *make_writable(Clock **clock, int height, uint32_t size, uint64_t latest)
{
    Clock *old = *clock, *kept = is_spent(old) ? NULL : old;
    height = Py_MAX(height, kept ? kept->height : 0);
    bool fits = kept && kept->height == height && (height || kept->size >= size);
    if (!fits || atomic_load_explicit(&old->references, memory_order_acquire) > 1) {
        *clock = copy_clock(kept, height, Py_MAX(size, kept ? kept->size : 0));
        clock_drop(old);
    }
    (*clock)->latest = Py_MAX((*clock)->latest, latest);
    return *clock;
}

static bool has_news(const Clock *from, const Clock *to, bool hard)
{
    if (from == to || is_spent(from))
        return false;
    if (!to || from->latest > to->latest)
        return true;
    if (to->height > from->height)
        return has_news(from, parts_of(to)[0], hard);
    for (uint32_t index = 0; from->height && index < PARTS; index++)
        if (has_news(parts_of(from)[index], to->height == from->height ? parts_of(to)[index] : index ? NULL : to, hard))
            return true;
    for (uint32_t slot = 0; slot < from->size; slot++) {
        Known ours = slot < to->size ? to->of[slot] : (Known){0, 0}, theirs = from->of[slot];
        if (theirs.soft > ours.soft || (hard && theirs.hard > ours.hard))
            return true;
    }
    return false;
}

static void join(Clock **into, Clock *from, bool hard, bool is_part)
{
    /* Most joins bring no news, and must not cost a copy. */
    if (!has_news(from, *into, hard))
        return;
    /* A lone leaf is cheaper to keep, since whoever shares it must copy it at the next change. */
    if (hard && (is_part || from->height) && !has_news(*into, from, true)) {
        clock_drop(*into);
        *into = clock_share(from);
        return;
    }
    Clock *ours = make_writable(into, from->height, from->size, from->latest);
    if (ours->height > from->height)
        return join(&parts_of(ours)[0], from, hard, true);
    for (uint32_t index = 0; from->height && index < PARTS; index++)
        join(&parts_of(ours)[index], parts_of(from)[index], hard, true);
    for (uint32_t slot = 0; slot < from->size; slot++) {
        ours->of[slot].soft = Py_MAX(ours->of[slot].soft, from->of[slot].soft);
        if (hard)
            ours->of[slot].hard = Py_MAX(ours->of[slot].hard, from->of[slot].hard);
    }
}

void clock_join(Clock **into, Clock *from, bool hard) { join(into, from, hard, false); }

void clock_advance(Clock **clock, uint32_t slot, uint64_t time, bool hard)
{
    Known before = known(*clock, slot);
    if (time <= (hard ? before.hard : before.soft))
        return;
    for (;;) {
        int height = 0;
        while (slot >= slots_at(height))
            height++;
        Clock *ours = make_writable(clock, height, slot + 1, time);
        if (!ours->height)
            break;
        uint32_t width = slots_at(ours->height - 1);
        clock = &parts_of(ours)[slot / width];
        slot &= width - 1;
    }
    Known *entry = &(*clock)->of[slot];
    entry->soft = Py_MAX(entry->soft, time);
    if (hard)
        entry->hard = time;
}
