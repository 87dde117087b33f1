/* Where each access enters. One that repeats its thread's last is recorded here, without the check of check.c. */
#include "core.h"

/* What `record_access` comes to for a variable whose one record is this thread's write of the same kind. */
static bool write_again(Thread *thread, const Access *access)
{
    Shadow *shadow = open_existing_shadow(access->object);
    if (!shadow)
        return false;
    Cell *cell = shadow->rare || shadow->is_owner ? NULL : find_cell(shadow, access->cell);
    Record *last = cell && cell->count == 1 && cell->published == thread->clock ? records_of(cell) : NULL;
    int tags = access->tags & WRITE_TAGS & ~(HANDED | RELAYS); /* There is no read that its value could have come from. */
    bool again = last && thread->counted && last->slot == thread->slot && last->time > RELAXED(floor_time) &&
                 last->extent == access->cell_extent && last->tags == tags;
    if (again) {
        uint64_t time = thread->last_access = RELAXED(thread->time);
        /* With no release in between, whatever races with this update races with the last one, whose stack can stay. */
        bool is_same_update = access->tags & AT_ONCE && last->time >= thread->released && site_of(last->context) == access->site;
        uint32_t context = is_same_update ? last->context : current_context(thread, access->site);
        set_record(last, time, access->cell_extent, tags, thread->slot, access->item, context, false);
        SET_RELAXED(thread->time, time + 1);
    }
    close_shadow(access->object);
    return again;
}

/* What `check_access` does for a read that the thread has made before, without an `Access`. False if it did nothing. */
bool read_again(Site *site, PyObject *object, uint64_t cell, int tags, int extent)
{
    Thread *thread = known_thread();
    return thread && is_up_to_date(thread) && !thread->tasks && RELAXED(threads_may_race) && RELAXED(recording) &&
           !RELAXED(tracing) && !(site->tags & BORROWED) && repeat_read(thread, site, object, cell, tags & READ_TAGS, extent);
}

void check_access(Access *access)
{
    Thread *thread = this_thread();
    if (!thread)
        return;
    if (thread->tasks)
        check_task_access(thread, access);
    if (!RELAXED(threads_may_race))
        return;
    int extent = access->cell_extent | access->header_extent;
    if (access->sort != AN_ITEM && extent & WRITES && !RELAXED(tracing) && write_again(thread, access))
        return;
    bool repeatable = !(extent & WRITES) && !(access->tags & FEEDS) && !(access->cell && access->header_extent) &&
                      access->item <= ITEM_WITH_OWN_CELL && !access->selection && !RELAXED(tracing);
    uint64_t cell = access->cell ? access->cell : HEADER;
    if (!repeatable || !repeat_read(thread, access->site, access->object, cell, access->tags & READ_TAGS, extent))
        record_access(thread, access, repeatable);
}
