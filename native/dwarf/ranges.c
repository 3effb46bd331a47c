/* The addresses that an entry covers. */
#include "internal.h"

enum {
    END_OF_LIST, BASE_ADDRESSX, STARTX_ENDX, STARTX_LENGTH, OFFSET_PAIR, BASE_ADDRESS, START_END,
    START_LENGTH
};

/* Before DWARF 5. A split unit's lists stay in the skeleton's file. */
static bool add_address_pairs(const struct unit *unit, uint64_t offset, interval_set *set, uint64_t owner)
{
    const struct unit *skeleton = unit->skeleton;
    struct cursor cursor = skeleton ? section_at(skeleton->file, RANGES, skeleton->split_ranges_base + offset)
                                    : section_at(unit->file, RANGES, offset);
    struct dwarf *dwarf = unit->file->dwarf;
    unsigned size = unit->encoding.address_size;
    for (uint64_t base = unit->base_address; spend(dwarf);) {
        uint64_t low = read_fixed(&cursor, size), high = read_fixed(&cursor, size);
        if (!low && !high)
            return !cursor.failed;
        if (low == UINT64_MAX >> (64 - 8 * size))
            base = high;
        else if (!intervals_add(dwarf, set, base + low, base + high, owner))
            break;
    }
    return false;
}

static bool add_range_list(const struct unit *unit, struct value list, interval_set *set, uint64_t owner)
{
    struct dwarf *dwarf = unit->file->dwarf;
    struct encoding encoding = unit->encoding;
    if (is_list_index(list)) {
        struct cursor slot =
            section_at(unit->file, RNGLISTS, unit->rnglists_base + list.number * encoding.offset_size);
        list.number = unit->rnglists_base + read_fixed(&slot, encoding.offset_size);
        if (slot.failed)
            return false;
    }
    struct cursor cursor = section_at(unit->file, RNGLISTS, list.number);
    for (uint64_t base = unit->base_address; spend(dwarf);) {
        uint8_t kind = read_byte(&cursor);
        uint64_t low = 0, high = 0;
        if (kind == END_OF_LIST || kind > START_LENGTH)
            return kind == END_OF_LIST && !cursor.failed;

        if (kind == OFFSET_PAIR)
            low = base + read_uleb(&cursor);
        else if (kind >= BASE_ADDRESS)
            low = read_fixed(&cursor, encoding.address_size);
        else if (!indexed_address(unit, read_uleb(&cursor), &low))
            break;

        if (kind == BASE_ADDRESS || kind == BASE_ADDRESSX)
            base = low;
        else if (kind == START_END)
            high = read_fixed(&cursor, encoding.address_size);
        else if (kind != STARTX_ENDX)
            high = (kind == OFFSET_PAIR ? base : low) + read_uleb(&cursor);
        else if (!indexed_address(unit, read_uleb(&cursor), &high))
            break;

        /* Offsets from the base of discarded code would land on real code. */
        bool is_discarded = kind == OFFSET_PAIR && base != unit->base_address &&
                            (base < dwarf->source.lowest_code || low < base);
        if (!is_discarded && !intervals_add(dwarf, set, low, high, owner))
            break;
    }
    return false;
}

bool add_ranges(const struct unit *unit, const struct entry *entry, interval_set *set, uint64_t owner)
{
    struct value list = attribute(entry, RANGE_LIST), end = attribute(entry, HIGH_PC);
    if (list.form)
        return unit->encoding.version < 5 ? add_address_pairs(unit, list.number, set, owner)
                                          : add_range_list(unit, list, set, owner);
    uint64_t low, high;
    if (!end.form)
        return true;
    if (!address_of(unit, attribute(entry, LOW_PC), &low))
        return false;
    if (!address_of(unit, end, &high))
        high = low + end.number;
    return intervals_add(unit->file->dwarf, set, low, high, owner);
}
