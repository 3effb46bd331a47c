/* Copies names out of a string table, so that Python can decode a whole batch in one call.
 * Finding and slicing them one by one took over half the time of reading a symbol table. */
#include <stdint.h>
#include <string.h>

/* Writes each name and its NUL to `out`. Returns the bytes written, or -1 if a name is
 * unterminated or `out` is too small. */
__attribute__((visibility("default"))) int64_t gather_names(const char *table, uint64_t table_size,
                                                            const uint32_t *offsets, uint64_t count,
                                                            char *out, uint64_t capacity)
{
    uint64_t used = 0;
    for (uint64_t index = 0; index < count; index++) {
        uint64_t offset = offsets[index];
        const char *end = offset < table_size ? memchr(table + offset, 0, table_size - offset) : NULL;
        uint64_t size = end ? (uint64_t)(end - table) - offset + 1 : UINT64_MAX;
        if (size > capacity - used)
            return -1;
        memcpy(out + used, table + offset, size);
        used += size;
    }
    return (int64_t)used;
}
