/* Finds every byte sequence that could be a direct branch to a marked address.
 *
 * Decoding libtorch_cpu's 285 MB of code takes 23 s. This pass decodes nothing, and leaves a few
 * candidates for a real decoder to confirm.
 */
#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { SHORT_REACH = 130 };

/* `marks` has a bit for each address from `marks_start` on. Writes (source, target) pairs while
 * there is room, and returns how many there are. */
__attribute__((visibility("default"))) uint64_t
find_branches(const uint8_t *code, uint64_t size, uint64_t address, const uint8_t *marks,
              uint64_t marks_start, uint64_t mark_count, uint64_t *found, uint64_t capacity)
{
    uint64_t count = 0;
    for (uint64_t at = 0; at + 2 <= size; at++) {
        uint32_t distance = 0;
        if (at + 5 <= size)
            memcpy(&distance, code + at + 1, 4);
        uint64_t near = address + at + 5 + (uint64_t)(int32_t)le32toh(distance);
        bool is_close = address + at + SHORT_REACH - marks_start < mark_count + 2 * SHORT_REACH;
        if (__builtin_expect(near - marks_start >= mark_count && !is_close, 1))
            continue;

        uint8_t opcode = code[at];
        bool is_near = opcode == 0xe8 || opcode == 0xe9 || (at && code[at - 1] == 0x0f && opcode >> 4 == 8);
        bool is_short = opcode == 0xeb || opcode >> 4 == 7 || (opcode >= 0xe0 && opcode <= 0xe3);
        uint64_t target = is_near ? near : address + at + 2 + (uint64_t)(int8_t)code[at + 1];
        uint64_t bit = target - marks_start;
        if ((is_near || is_short) && bit < mark_count && marks[bit / 8] >> bit % 8 & 1) {
            if (count < capacity) {
                found[2 * count] = address + at;
                found[2 * count + 1] = target;
            }
            count++;
        }
    }
    return count;
}
