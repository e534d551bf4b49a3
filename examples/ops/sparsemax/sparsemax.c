/* x and the result are [rows, width]. numbers: the temperature.

   With a row's peak moved to 0, its threshold is -1 or more. Each round solves for the threshold as if all that lies
   above the last guess were kept. That only raises it, and it is right once no value drops out. */
#include <uzaleat.h>

UzOpKernel sparsemax_rows;

static void sparsemax(const float *x, int64_t width, float scale, float *y) {
    float peak = x[0], threshold = -1;
    for (int64_t i = 1; i < width; i++) peak = x[i] > peak ? x[i] : peak;
    for (int64_t i = 0; i < width; i++) y[i] = (x[i] - peak) * scale;

    for (int64_t before = width + 1;;) {
        int64_t kept = 0;
        float total = 0;
        for (int64_t i = 0; i < width; i++)
            if (y[i] > threshold) kept++, total += y[i];
        if (kept >= before) break;
        threshold = (total - 1) / kept, before = kept;
    }
    for (int64_t i = 0; i < width; i++) y[i] = y[i] <= threshold ? 0 : y[i] - threshold;
}

void sparsemax_rows(int64_t rows, const float *const *inputs, const int64_t *widths, const double *numbers,
                    float *result) {
    for (int64_t row = 0; row < rows; row++)
        sparsemax(inputs[0] + row * widths[0], widths[0], 1 / numbers[0], result + row * widths[1]);
}
