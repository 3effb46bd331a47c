/* Growing arrays, and sets of address ranges. */
#include "internal.h"

bool grow(struct dwarf *dwarf, void *items, uint64_t count, uint64_t *capacity, size_t item_size)
{
    if (!spend(dwarf) || count >= NOBODY)
        return false;
    if (count < *capacity)
        return true;
    void *array;
    memcpy(&array, items, sizeof array);
    uint64_t larger = count + count / 2 + 8;
    if (!(array = realloc(array, larger * item_size)))
        return false;
    memcpy(items, &array, sizeof array);
    *capacity = larger;
    return true;
}

bool intervals_add(struct dwarf *dwarf, interval_set *set, uint64_t low, uint64_t high, uint64_t owner)
{
    if (low >= high || low < dwarf->source.lowest_code)
        return true;
    struct interval *added = PUSH(dwarf, *set);
    if (added)
        *added = (struct interval){low, high, (uint32_t)owner, NOBODY};
    return added;
}

/* Outer before inner. Of two equal ranges, the later owner is the one nested in the other. */
static int compare_intervals(const void *left, const void *right)
{
    const struct interval *a = left, *b = right;
    if (a->low != b->low)
        return a->low < b->low ? -1 : 1;
    if (a->high != b->high)
        return a->high > b->high ? -1 : 1;
    return (a->owner > b->owner) - (a->owner < b->owner);
}

void intervals_sort(interval_set *set)
{
    if (set->count)
        qsort(set->items, set->count, sizeof *set->items, compare_intervals);
    for (uint32_t index = 1; index < set->count; index++) {
        uint32_t outer = index - 1;
        while (outer != NOBODY && set->items[outer].high <= set->items[index].high)
            outer = set->items[outer].outer;
        set->items[index].outer = outer;
    }
}

const struct interval *intervals_innermost(const interval_set *set, uint64_t address)
{
    uint64_t low = 0, high = set->count;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (set->items[middle].low <= address)
            low = middle + 1;
        else
            high = middle;
    }
    uint32_t index = (uint32_t)low - 1;
    while (index != NOBODY && set->items[index].high <= address)
        index = set->items[index].outer;
    return index == NOBODY ? NULL : &set->items[index];
}
