/* vpdpbusd as Intel's manual defines it. It changes no register, so it can be called from the middle of any code. */
#include <stdint.h>

struct operands {
    int32_t sums[16];
    uint8_t first[64];
    int8_t second[64];
};

int has_vnni, was_emulated;

__attribute__((no_caller_saved_registers, visibility("hidden"))) void emulate(struct operands *of) {
    for (int i = 0; i < 64; i++) of->sums[i / 4] += of->first[i] * of->second[i];
    was_emulated = 1;
}
