#include <math.h>
#include <uzaleat.h>

UzOpKernel mix, twice_but_the_last, crash;

void mix(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers, float *result) {
    int64_t depth = widths[0], width = widths[3];
    for (int64_t row = 0; row < rows; row++)
        for (int64_t j = 0; j < width; j++) {
            float sum = 0;
            for (int64_t k = 0; k < widths[1] / width; k++) sum += inputs[0][row * depth + k] * inputs[1][k * width + j];
            result[row * width + j] = numbers[0] * tanhf(sum) * inputs[2][row] + numbers[1];
        }
}

void twice_but_the_last(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers,
                        float *result) {
    for (int64_t i = 0; i < rows * widths[0] - 1; i++) result[i] = 2 * inputs[0][i];
}

void crash(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers, float *result) {
    *(volatile float *)0 = 1;
}

UzSequenceKernel fade, fade_and_forget;

void fade(int64_t tokens, const float *const *inputs, const int64_t *widths, const double *numbers, float *result,
          float *state) {
    for (int64_t done = 0; done < tokens; done++)
        for (int64_t j = 0, at = (numbers[0] ? tokens - 1 - done : done) * widths[0]; j < widths[0]; j++, at++)
            result[at] = state[j] = inputs[2][at] * state[j] + inputs[0][j] * inputs[1][at];
}

void fade_and_forget(int64_t tokens, const float *const *inputs, const int64_t *widths, const double *numbers,
                     float *result, float *state) {
    fade(tokens, inputs, widths, numbers, result, state);
    state[0] = 0;
}
