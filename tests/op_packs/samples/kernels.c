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
