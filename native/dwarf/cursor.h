/* Every byte of DWARF is read through a cursor. One that has failed stays failed and yields
 * zeros, so a decoder may read a whole record and check once. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct bytes {
    const uint8_t *data;
    uint64_t size;
};

struct cursor {
    const uint8_t *data;
    uint64_t at, end; /* at <= end */
    bool big_endian, failed;
};

static inline void cursor_fail(struct cursor *cursor)
{
    cursor->failed = true;
    cursor->at = cursor->end;
}

static inline struct cursor cursor_at(struct bytes section, uint64_t offset, bool big_endian)
{
    struct cursor cursor = {section.data, offset, section.size, big_endian, false};
    if (offset > section.size)
        cursor_fail(&cursor);
    return cursor;
}

static inline bool skip(struct cursor *cursor, uint64_t size)
{
    if (size > cursor->end - cursor->at)
        cursor_fail(cursor);
    else
        cursor->at += size;
    return !cursor->failed;
}

static inline uint64_t read_fixed(struct cursor *cursor, unsigned size)
{
    uint64_t start = cursor->at, value = 0;
    if (!skip(cursor, size))
        return 0;
    for (unsigned index = 0; index < size; index++)
        value = value << 8 | cursor->data[start + (cursor->big_endian ? index : size - 1 - index)];
    return value;
}

static inline uint8_t read_byte(struct cursor *cursor) { return (uint8_t)read_fixed(cursor, 1); }

/* A signed number comes back in two's complement: all arithmetic here wraps. */
static inline uint64_t read_leb(struct cursor *cursor, bool is_signed)
{
    uint64_t value = 0;
    for (unsigned shift = 0; cursor->at < cursor->end && shift < 140; shift += 7) {
        uint8_t byte = cursor->data[cursor->at++];
        if (shift < 64)
            value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return is_signed && byte & 0x40 && shift < 57 ? value | UINT64_MAX << (shift + 7) : value;
    }
    cursor_fail(cursor);
    return 0;
}

static inline uint64_t read_uleb(struct cursor *cursor) { return read_leb(cursor, false); }

static inline const char *read_string(struct cursor *cursor)
{
    const uint8_t *start = cursor->at < cursor->end ? cursor->data + cursor->at : NULL;
    const uint8_t *nul = start ? memchr(start, 0, cursor->end - cursor->at) : NULL;
    if (!nul) {
        cursor_fail(cursor);
        return NULL;
    }
    cursor->at += (uint64_t)(nul - start) + 1;
    return (const char *)start;
}

/* Reads a unit's length and narrows the cursor to it. Returns the size of an offset: 4, or 8 in
 * DWARF64. */
static inline uint8_t enter_unit(struct cursor *cursor)
{
    uint64_t length = read_fixed(cursor, 4);
    bool is_64 = length == UINT32_MAX;
    if (is_64)
        length = read_fixed(cursor, 8);
    if (length > cursor->end - cursor->at)
        cursor_fail(cursor);
    else
        cursor->end = cursor->at + length;
    return is_64 ? 8 : 4;
}
