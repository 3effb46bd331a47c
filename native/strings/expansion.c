/* Bounds the size of a demangled name without parsing it. In Python this cost as much as
 * demangling. Text in an identifier that looks like a reference only loosens the bound. */
#include <stdbool.h>
#include <stdint.h>

enum { MOST_SUBSTITUTIONS = 1024 };

static bool is_lower(char letter) { return letter >= 'a' && letter <= 'z'; }

/* Reads the number and the _ that follow a reference's letter. Returns -1 if they do not. */
static int64_t index_after(const char *letter, bool is_rust)
{
    int64_t index = 0;
    const char *at = letter + 1;
    for (; *at != '_'; at++) {
        bool is_digit = *at >= '0' && *at <= '9';
        if (!is_digit && !(*at >= 'A' && *at <= 'Z') && !(is_rust && is_lower(*at)))
            return -1;
        if (index < MOST_SUBSTITUTIONS)
            index = 36 * index + (is_digit ? *at - '0' : *at - 'A' + 10);
    }
    return index + (at > letter + 1);
}

/* A reference stands for no more than all that came before its first use, or before the first use
 * of a later one. A pack expansion repeats its pattern at most once for each byte of the name. */
__attribute__((visibility("default"))) double demangled_size_bound(const char *name, uint64_t length)
{
    double sizes[MOST_SUBSTITUTIONS], parameter_size = 0, size = 0, repeats = 1;
    int64_t known = 0;
    bool is_rust = name[1] == 'R', is_nested = false;
    for (const char *at = name + 2; *at; at++, size++) {
        int64_t index = (is_rust ? *at == 'B' : *at == 'S' || *at == 'T') ? index_after(at, is_rust) : -1;
        if (index >= 0 && (is_rust || index >= MOST_SUBSTITUTIONS)) {
            size *= 2;
        } else if (index >= 0 && *at == 'S') {
            while (known <= index)
                sizes[known++] = size;
            size += sizes[index];
        } else if (index >= 0) {
            parameter_size = parameter_size ? parameter_size : size;
            size += parameter_size;
        }
        /* A function inside the name has template parameters of its own. */
        is_nested |= *at == 'Z';
        if (is_nested && *at == 'I')
            parameter_size = 0;
        bool is_in_a_word = is_lower(at[-1]) && at[1] && is_lower(at[2]);
        if (!is_rust && at[1] == 'p' && (*at == 'D' || (*at == 's' && !is_in_a_word)))
            repeats *= (double)length;
    }
    return size * repeats;
}
