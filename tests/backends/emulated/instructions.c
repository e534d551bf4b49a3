/* Two instructions as Intel's manual defines them. They change no register, so any code can call them. */
#include <stdint.h>

#define SAVES_ALL __attribute__((no_caller_saved_registers, visibility("hidden")))

int has_extension, was_emulated;

struct bytes {
    int32_t sums[16];
    uint8_t first[64];
    int8_t second[64];
};

SAVES_ALL void vpdpbusd(struct bytes *of) {
    for (int i = 0; i < 64; i++) of->sums[i / 4] += of->first[i] * of->second[i];
    was_emulated = 1;
}

struct halves {
    uint32_t sums[16];
    uint16_t first[32], second[32];
};

/* On the x87 stack, which the kernels leave empty. The odd products come first. */
SAVES_ALL void vdpbf16ps(struct halves *of) {
    for (int i = 0; i < 2 * LANES; i++) {
        uint32_t first = (uint32_t)of->first[i ^ 1] << 16, second = (uint32_t)of->second[i ^ 1] << 16;
        __asm__("flds %1; fmuls %2; fadds %0; fstps %0" : "+m"(of->sums[i / 2]) : "m"(first), "m"(second));
    }
    was_emulated = 1;
}
