/* The access check: which earlier accesses of a location are unordered with this one?
 *
 * A cell keeps the latest access of each kind that nothing later is known to follow. As in FastTrack
 * (Flanagan and Freund, 2009) each is one epoch, and a cell of ordered accesses stays small; keeping
 * the kinds apart makes a race's class independent of which thread ran first. A racy read orders
 * what came before the write that it saw, as in SHB (Mathur, Kini and Viswanathan, 2018).
 * What a race means is decided in findings/rules.py.
 */
#include "core.h"

#define MAY_BE_DEPENDED_ON (FEEDS | RETURNED)
#define MAY_DEPEND (UPDATES | HANDED | RELAYS)
#define MAX_RACES 16
#define CROWD 16 /* records in one cell */

typedef struct { Record earlier, later, dependent; bool one_location; } Race;

typedef struct {
    Access *access;
    Thread *thread;
    Shadow *shadow;
    Record record;
    uint64_t time;
    uint32_t context; /* without a source */
    int item;
    bool soft_edges_count, repeatable, repeated;
    int race_count;
    Race races[MAX_RACES];
} Check;

static inline int conflicts_of(int extent)
{
    return (extent & READS_SHAPE ? RESHAPES : 0) | (extent & READS_ITEMS ? WRITES_ITEMS | WRITES_AN_ITEM : 0) |
           (extent & WRITES_ITEMS ? READS_ITEMS | WRITES_ITEMS | WRITES_AN_ITEM : 0) |
           (extent & WRITES_AN_ITEM ? READS_ITEMS | WRITES_ITEMS : 0) | (extent & RESHAPES ? READS_SHAPE | RESHAPES : 0);
}

static uint64_t signature_of(const Record *record)
{
    return mix((uint64_t)record->context << 24 | record->tags << 8 | record->extent);
}

static void add_race(Check *check, Race race)
{
    uint64_t signature = mix(signature_of(&race.earlier) + 1) + signature_of(&race.later);
    signature = mix(signature) + race.dependent.context * 4ull + race.one_location * 2 + (race.earlier.item == race.later.item);
    if (check->race_count < MAX_RACES && first_report(signature))
        check->races[check->race_count++] = race;
}

static Suspicion *find_suspicion(Rare *rare, uint64_t key, uint32_t slot)
{
    for (uint32_t index = 0; index < rare->suspicion_count; index++)
        if (rare->suspicions[index].key == key && rare->suspicions[index].read.slot == slot)
            return &rare->suspicions[index];
    return NULL;
}

static void suspect(Shadow *shadow, uint64_t key, const Record *read, const Record *conflicting)
{
    enum { MAX_SUSPICIONS = 64 };
    Rare *rare = need_rare(shadow);
    Suspicion *suspicion = find_suspicion(rare, key, read->slot);
    if (!suspicion && rare->suspicion_count == MAX_SUSPICIONS)
        suspicion = &rare->suspicions[mix(key + read->slot) % MAX_SUSPICIONS];
    if (!suspicion) {
        MAKE_ROOM(rare->suspicions, rare->suspicion_count);
        suspicion = &rare->suspicions[rare->suspicion_count++];
    }
    *suspicion = (Suspicion){key, *read, *conflicting};
}

/* A dependent write confirms the suspicion against its thread's last read; a new read lifts it. */
static Py_NO_INLINE void resolve_suspicion(Check *check, uint64_t key)
{
    Rare *rare = check->shadow->rare;
    Suspicion *suspicion = find_suspicion(rare, key, check->record.slot);
    if (!suspicion)
        return;
    bool reads_too = check->access->tags & AT_ONCE;
    if (check->record.tags & MAY_DEPEND && !reads_too && suspicion->read.time > RELAXED(floor_time))
        add_race(check, (Race){suspicion->conflicting, suspicion->read, check->record, key != HEADER});
    *suspicion = rare->suspicions[--rare->suspicion_count];
}

static bool is_softly_ordered(const Check *check, const Cell *cell, const Record *earlier)
{
    bool made_it = earlier->tags & FRESH && check->access->sort != AN_ITEM; /* No later race can undo that order. */
    return check->soft_edges_count && (made_it || !cell->raced) && earlier->time <= known(check->thread->clock, earlier->slot).soft;
}

/* For a conflicting access that no synchronisation orders. */
static Py_NO_INLINE void judge(Check *check, Cell *cell, const Record *earlier, bool one_location)
{
    if (is_softly_ordered(check, cell, earlier) || in_finished_import(earlier->slot, earlier->time))
        return;
    const Record *later = &check->record;
    check->repeatable = false;
    add_race(check, (Race){.earlier = *earlier, .later = *later, .one_location = one_location});
    if (earlier->tags & MAY_BE_DEPENDED_ON)
        suspect(check->shadow, cell->key, earlier, later);
    if (later->tags & MAY_BE_DEPENDED_ON)
        suspect(check->shadow, cell->key, later, earlier);
    /* The edge that a racy read gives must not order its own location, or its own container. */
    cell->raced = true;
    if (check->access->sort == AN_ITEM)
        need_rare(check->shadow)->raced_at = RELAXED(floor_time) + 1;
}

static inline bool is_ordered(const Check *check, const Record *earlier)
{
    return earlier->slot == check->record.slot || earlier->time <= known(check->thread->clock, earlier->slot).hard ||
           earlier->time <= RELAXED(floor_time);
}

static Py_NO_INLINE void follow_writes(Thread *thread, Cell *cell, int extents)
{
    clock_join(&thread->clock, cell->published, false);
    Record *records = records_of(cell);
    for (uint32_t index = 0; index < cell->count; index++)
        if (records[index].extent & extents && records[index].slot != thread->slot)
            clock_advance(&thread->clock, records[index].slot, records[index].time, false);
}

/* A write can only have come from a value returned earlier if this thread read one since its last write. */
static const Record *returned_since_last_write(Cell *cell, uint32_t slot)
{
    uint64_t written = RELAXED(floor_time);
    Record *records = records_of(cell), *returned = NULL;
    for (uint32_t index = 0; index < cell->count; index++) {
        Record *record = &records[index];
        if (record->slot == slot && record->extent & WRITES)
            written = Py_MAX(written, (uint64_t)record->time);
        else if (record->slot == slot && record->tags & MAY_BE_DEPENDED_ON && (!returned || record->time >= returned->time))
            returned = record;
    }
    return returned && returned->time > written ? returned : NULL;
}

static Py_NO_INLINE void find_source(Check *check, Cell *cell)
{
    const Record *read = returned_since_last_write(cell, check->record.slot);
    if (read && read->repeated) /* Its context is that of an earlier read. */
        return;
    if (read)
        check->record.context = context_with_source(check->thread, check->context, read->context);
    else
        check->record.tags &= ~(HANDED | RELAYS);
}

static Py_NO_INLINE void grow_records(Cell *cell)
{
    Record *many = resize(cell->capacity ? cell->many : NULL, 2 * cell->count * sizeof(Record));
    if (!cell->capacity)
        memcpy(many, cell->few, sizeof cell->few);
    cell->many = many;
    cell->capacity = 2 * cell->count;
}

static inline void set_extent(Check *check, int extent)
{
    int tags = check->access->tags & (extent & WRITES ? WRITE_TAGS : READ_TAGS);
    set_record(&check->record, check->time, extent, tags, check->thread->slot, check->item, check->record.context, false);
}

static inline void keep(Record *records, uint32_t *kept, const Record *record)
{
    Record *place = &records[(*kept)++];
    if (place != record)
        *place = *record;
}

static inline void check_and_record(Check *check, Cell *cell, int extent)
{
    Record *record = &check->record;
    bool writes = extent & WRITES, is_header = cell->key == HEADER;
    set_extent(check, extent);
    if (record->tags & (HANDED | RELAYS))
        find_source(check, cell);
    if (check->shadow->rare && record->tags & (MAY_DEPEND | MAY_BE_DEPENDED_ON))
        resolve_suspicion(check, cell->key);

    int conflicts = conflicts_of(extent), tags = record->tags, unordered_writes = 0;
    uint64_t floor = RELAXED(floor_time);
    uint32_t kept = 0, current = 0;
    bool read_before = false;
    Record *records = records_of(cell);
    const Clock *clock = check->thread->clock;
    const uint32_t slot = check->thread->slot;
    /* Another thread's read matters to a read only as a record to drop. In a crowd that waits until the cell is full. */
    bool skims = !writes && cell->count > CROWD && cell->count < cell->capacity;
    for (Record *earlier = records, *end = records + cell->count; earlier < end; earlier++) {
        if (earlier->time <= floor)
            continue;
        current++;
        if (skims && earlier->slot != slot && !(earlier->extent & WRITES)) {
            keep(records, &kept, earlier);
            continue;
        }
        bool own = earlier->slot == slot, same_kind = earlier->extent == extent && earlier->tags == tags;
        read_before &= !(earlier->extent & WRITES); /* Reads that alternate with writes would only be recalled. */
        if (earlier->repeated && (writes || (own && same_kind)))
            recall(check->access->object, cell->key, earlier);
        if (!own && earlier->time > known(clock, earlier->slot).hard) {
            unordered_writes |= earlier->extent & WRITES;
            if (earlier->extent & conflicts)
                judge(check, cell, earlier, !is_header);
        }
        else if (same_kind && !earlier->repeated) {
            read_before |= own;
            continue;
        }
        else if (writes && !is_header && !(earlier->tags & ~(FEEDS | FRESH)) && !(earlier->extent & REMOVES))
            continue; /* Whatever races with it races with this write, and no less harmfully. */
        keep(records, &kept, earlier);
    }
    cell->count = kept;
    if (!current)
        cell->raced = false;
    if (unordered_writes & conflicts && check->access->sees_value)
        follow_writes(check->thread, cell, conflicts & WRITES);
    if (kept == (cell->capacity ? cell->capacity : 2))
        grow_records(cell);
    check->repeated = read_before && check->repeatable;
    set_record(&records_of(cell)[cell->count++], check->time, extent, tags, slot, check->item, record->context, check->repeated);

    if (writes && is_header && unordered_writes)
        clock_join(&cell->published, check->thread->clock, false); /* A reader may see any of those writes. */
    else if (writes && cell->published != check->thread->clock) {
        clock_drop(cell->published);
        cell->published = clock_share(check->thread->clock);
    }
}

/* An item is touched too by whatever rewrote its whole container, and an append may have made it. */
static inline void check_item_against_header(Check *check, int extent)
{
    Cell *header = find_cell(check->shadow, HEADER);
    if (!header)
        return;
    Record *records = records_of(header);
    int followed = 0;
    for (uint32_t index = 0; index < header->count; index++) {
        Record *earlier = &records[index];
        if (!(earlier->extent & (WRITES_ITEMS | INSERTS)) || is_ordered(check, earlier) || is_softly_ordered(check, header, earlier))
            continue;
        if (earlier->extent & WRITES_ITEMS) {
            set_extent(check, extent);
            judge(check, header, earlier, false);
            followed |= WRITES_ITEMS;
        }
        else if (earlier->item == ANY_ITEM || (check->access->vague_key && !find_cell(check->shadow, check->access->cell)))
            followed |= INSERTS;
    }
    /* An index from the end goes on to read the header, and must not be ordered by its own edge. */
    if (followed && check->access->sees_value && !check->access->header_extent) {
        follow_writes(check->thread, header, followed);
        need_rare(check->shadow)->raced_at = RELAXED(floor_time) + 1;
    }
}

/* Holds the record against the cells of all items or attributes, or else against the header. */
static Py_NO_INLINE void check_every_cell(Check *check, bool header_only)
{
    Shadow *shadow = check->shadow;
    int conflicts = conflicts_of(check->record.extent);
    Cell *first = header_only ? find_cell(shadow, HEADER) : shadow->cells;
    for (Cell *cell = first; first && cell < (header_only ? first + 1 : first + shadow->capacity); cell++) {
        Record *records = records_of(cell);
        for (uint32_t each = 0; (cell->key == HEADER) == header_only && each < cell->count; each++) {
            if (!(records[each].extent & conflicts))
                continue;
            if (records[each].repeated)
                recall(check->access->object, cell->key, &records[each]);
            if (!is_ordered(check, &records[each]))
                judge(check, cell, &records[each], false);
        }
    }
}

static void check_other_cell(void *context, Cell *cell)
{
    Check *check = context;
    int conflicts = conflicts_of(check->record.extent), seen = 0;
    for (Record *earlier = records_of(cell), *end = earlier + cell->count; earlier < end; earlier++) {
        if (earlier->extent & conflicts && !is_ordered(check, earlier)) {
            judge(check, cell, earlier, true);
            seen |= earlier->extent & WRITES;
        }
    }
    if (seen && check->access->sees_value)
        follow_writes(check->thread, cell, seen);
}

/* Each set of a buffer's bytes has a cell. Returns the name of any call that may have raced with this access. */
static Py_NO_INLINE PyObject *check_selection(Check *check, uint64_t key)
{
    const Access *access = check->access;
    PyObject *unknown_call = NULL;
    bool is_new = !find_cell(check->shadow, key);
    check_and_record(check, need_cell(check->shadow, access->object, key), access->cell_extent);
    if (is_new)
        add_region(check->shadow, access->selection, key);
    if (note_use(check->shadow, check->thread, &access->selection->layout, access->cell_extent & WRITES, &unknown_call))
        visit_overlapping(check->shadow, access->selection, check_other_cell, check);
    return unknown_call;
}

/* The object came by a way that is not instrumented, such as a cache written in C. That way must
 * have ordered its making, though nothing tells up to which point. */
static Py_NO_INLINE void trust_publication(Thread *thread, Shadow *shadow)
{
    clock_advance(&thread->clock, shadow->creator, slot_time(shadow->creator), false);
    for (uint32_t index = 0; index < shadow->capacity && index < 16; index++)
        clock_join(&thread->clock, shadow->cells[index].published, false);
}

static void check_watched_loop(Check *check)
{
    Rare *rare = check->shadow->rare;
    uint64_t *seen = check->access->reshapes;
    if (check->record.extent & RESHAPES) {
        rare->reshapes++;
        rare->last_reshape = check->record;
    }
    else if (seen) {
        if (*seen && *seen != rare->reshapes + 1 && rare->last_reshape.time > RELAXED(floor_time))
            add_race(check, (Race){.earlier = rare->last_reshape, .later = check->record});
        *seen = rare->reshapes + 1;
    }
}

/* Go's rules: a map is one location, and a slice is a header and separate elements. */
static void coarsen(Access *access, uint64_t *cell, int *header_extent, int *item)
{
    *header_extent |= READS_SHAPE;
    if (family_of(access->object) != SEQUENCE) {
        *header_extent |= (access->cell_extent | *header_extent) & WRITES ? WRITES_ITEMS : READS_ITEMS;
        if (*item == ITEM_WITH_OWN_CELL)
            *item = 2 + (*cell >> 8) % 4094;
        *cell = 0;
    }
}

static Py_NO_INLINE void report(const Check *check, PyObject *label)
{
    SAVE_ERROR;
    const Access *access = check->access;
    PyObject *key = shown_key(access);
    for (int index = 0; index < check->race_count; index++) {
        const Race *race = &check->races[index];
        emit(Py_BuildValue("(siNOOONNN)", "race", reported_sort(access), name_owner(access), key, label ? label : Py_None,
                           race->one_location ? Py_True : Py_False, describe_record(&race->earlier),
                           describe_record(&race->later), describe_record(&race->dependent)));
    }
    RESTORE_ERROR;
}

/* An access to a `__dict__` is one to an attribute, or to all of them. Its `item` tells it from a direct one. */
static Py_NO_INLINE void record_on_owner(Thread *thread, const Access *item, Owner *owner)
{
    /* Whether a store adds an attribute is not known, so a loop over the names conflicts with every store. */
    int whole = (item->header_extent & (READS_ITEMS | WRITES_ITEMS | REMOVES)) | (item->tags & ITERATES ? READS_ITEMS : 0);
    Access access = {
        .site = item->site, .sort = AN_ATTRIBUTE, .tags = item->tags, .object = owner->object, .key = item->key,
        .cell = item->cell, .cell_extent = item->cell_extent & ~INSERTS, .item = THROUGH_NAMESPACE,
        .header_extent = item->cell ? 0 : whole,
        .sees_value = item->sees_value, .owner = owner,
    };
    if (access.cell || access.header_extent)
        record_access(thread, &access, false);
    Py_DECREF(owner->name);
}

Py_NO_INLINE void record_access(Thread *thread, Access *access, bool repeatable)
{
    if (!thread->counted)
        count_thread(thread);
    uint32_t context = current_context(thread, access->site);
    Shadow *shadow = access->owner ? open_existing_shadow(access->object) : open_shadow(access->object);
    if (!shadow)
        return;
    if (access->owner && shadow->serial != access->owner->serial)
        return close_shadow(access->object);
    Owner owner = shadow->rare && access->sort == AN_ITEM ? shadow->rare->owner : (Owner){0};
    Py_XINCREF(owner.name);

    uint64_t time = RELAXED(thread->time), floor = RELAXED(floor_time), cell = access->cell;
    if (access->tags & FRESH && !shadow->count) {
        shadow->born = time;
        shadow->creator = thread->slot;
    }
    else if (shadow->born > floor && shadow->creator != thread->slot &&
             shadow->born > known(thread->clock, shadow->creator).soft)
        trust_publication(thread, shadow);

    int header_extent = access->header_extent, item = access->item;
    if (shadow->watched && access->sort == AN_ITEM)
        coarsen(access, &cell, &header_extent, &item);

    Check check;
    check.access = access;
    check.thread = thread;
    check.shadow = shadow;
    check.context = context;
    check.race_count = 0;
    check.repeatable = repeatable && !owner.name && !(shadow->watched && access->sort == AN_ITEM);
    check.repeated = false;
    check.time = time;
    check.item = item;
    set_record(&check.record, time, 0, 0, thread->slot, item, context, false);
    check.soft_edges_count = !shadow->watched && !(access->sort == AN_ITEM && shadow->rare && shadow->rare->raced_at > floor);

    PyObject *unknown_call = NULL;
    if (cell) {
        if (access->sort == AN_ITEM && !(access->cell_extent & WRITES))
            check_item_against_header(&check, access->cell_extent);
        if (access->selection)
            unknown_call = check_selection(&check, cell);
        else
            check_and_record(&check, need_cell(shadow, access->object, cell), access->cell_extent);
        if (shadow->is_owner && access->sort == AN_ATTRIBUTE)
            check_every_cell(&check, true);
    }
    if (header_extent) {
        check_and_record(&check, need_cell(shadow, access->object, HEADER), header_extent);
        if ((header_extent & WRITES_ITEMS || access->owner) && shadow->count > 1)
            check_every_cell(&check, false);
        /* From here on the header answers for the items, so each of their cells is visited once. */
        if (header_extent & WRITES_ITEMS && shadow->count > 1)
            drop_item_cells(shadow, access->object);
        if (shadow->watched)
            check_watched_loop(&check);
    }
    uint64_t serial = shadow->serial;
    access->deep = shadow->deep;
    access->label = shadow->watched ? shadow->rare->label : NULL;
    if (check.repeated)
        expect_repeats(thread, access->object, cell ? cell : HEADER, &check.record);
    else
        close_shadow(access->object);

    thread->last_access = time;
    /* What follows a write must not be ordered by a read that sees it. */
    if ((access->cell_extent | header_extent) & WRITES)
        SET_RELAXED(thread->time, time + 1);
    if (check.race_count)
        report(&check, access->label);
    if (unknown_call)
        note_unchecked_call(unknown_call);
    if (__builtin_expect(RELAXED(tracing), 0) && !access->owner)
        log_access(thread, access, serial, cell, header_extent, &check.record);
    if (owner.name)
        record_on_owner(thread, access, &owner);
}
