// Reads a matrix in any format of graph/formats.py, which comes as constants, in the layout of graph/quantization.py.
// The including shader has `codes`, `scales`, and the strides of their panels as CODE_STRIDE and SCALE_STRIDE.
//
// Fetching words and unpacking them are apart, so that a kernel can do other work while memory answers.
const int PANEL = 16;

layout(constant_id = 16) const int LOW_BITS = 8;
layout(constant_id = 17) const int HIGH_BITS = 0;
layout(constant_id = 18) const int ZERO = 128;
layout(constant_id = 19) const int GROUP_COLUMNS = 64;
layout(constant_id = 20) const int BLOCK_COLUMNS = 64;
layout(constant_id = 21) const int SCALE_BITS = 32;
layout(constant_id = 22) const int SCALE_WORDS = 1;
layout(constant_id = 23) const int FACTOR_BITS = 0;
layout(constant_id = 24) const int FACTOR_ZERO = 0;
layout(constant_id = 25) const int MINIMA_AT = 0; // the first bit of each field, or 0 if there is none
layout(constant_id = 26) const int FACTORS_AT = 0;
layout(constant_id = 27) const int MINIMUM_FACTORS_AT = 0;
layout(constant_id = 28) const bool IS_BF16 = false;
layout(constant_id = 29) const int TABLE_0 = 0; // four levels to a word, each with ZERO added
layout(constant_id = 30) const int TABLE_1 = 0;
layout(constant_id = 31) const int TABLE_2 = 0;
layout(constant_id = 32) const int TABLE_3 = 0;

const bool IS_FLOAT = SCALE_BITS == 0, HAS_TABLE = TABLE_0 != 0;

// A strip is 32 columns of a row. Its steps are in up to six words, and a quad's codes in up to two.
const int STRIP = 32, STRIP_QUADS = STRIP / 4;
const int SCALE = 0, MINIMUM = 1, FACTORS = 2, MINIMUM_FACTORS = 4, STEP_WORDS = 6;
const int STRIP_FACTOR_BITS = FACTOR_BITS > 0 ? FACTOR_BITS * STRIP / GROUP_COLUMNS : 32;
const bool FACTORS_STRADDLE = 32 % STRIP_FACTOR_BITS + (FACTORS_AT | MINIMUM_FACTORS_AT) % STRIP_FACTOR_BITS != 0;
const bool MINIMUM_BESIDE_SCALE = MINIMA_AT == 16 && FACTOR_BITS > 0;

int in_panels(int row, uint word, int stride) { return (row >> 4) * stride + int(word) * PANEL + (row & 15); }

// Which word of its row's codes holds a column's low or high bits.
uint code_word(bool is_high, uint column) {
    uint first = column / BLOCK_COLUMNS * uint(BLOCK_COLUMNS * (LOW_BITS + HIGH_BITS) / 32);
    uint within = column % BLOCK_COLUMNS;
    return first + (is_high ? BLOCK_COLUMNS * LOW_BITS + within * HIGH_BITS : within * LOW_BITS) / 32;
}

// Where the first number of a field for a column's strip begins, among the bits of its block's scales.
uint step_bit(int field, uint column) {
    uint group = column % BLOCK_COLUMNS / STRIP * STRIP / GROUP_COLUMNS;
    if (field >= FACTORS) return (field == FACTORS ? FACTORS_AT : MINIMUM_FACTORS_AT) + group * FACTOR_BITS;
    return (field == SCALE ? 0 : MINIMA_AT) + (FACTOR_BITS > 0 ? 0 : group * SCALE_BITS);
}

bool has_step_word(int i) {
    if (i < FACTORS) return i == SCALE ? !IS_FLOAT : MINIMA_AT > 0 && !MINIMUM_BESIDE_SCALE;
    return (i < MINIMUM_FACTORS ? FACTORS_AT : MINIMUM_FACTORS_AT) > 0 && (i % 2 == 0 || FACTORS_STRADDLE);
}

// Which word of its row's scales is the i-th for a column's strip.
uint step_word(int i, uint column) {
    uint word = i < FACTORS ? step_bit(i, column) / 32 : step_bit(i & ~1, column) / 32 + i % 2;
    return column / BLOCK_COLUMNS * SCALE_WORDS + min(word, SCALE_WORDS - 1);
}

// Of the low 16 bits. Scales are often subnormal in fp16, and unpackHalf2x16 may take those as zero.
float from_f16(uint bits) {
    float tiny = float(bits & 0x3ffu) * uintBitsToFloat(bits << 16 & 0x80000000u | 0x33800000u); // 2^-24
    return (bits & 0x7c00u) == 0 ? tiny : unpackHalf2x16(bits).x;
}

vec2 floats_in(uint word) {
    if (IS_BF16) return uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
    return vec2(from_f16(word), from_f16(word >> 16));
}

float factor_in(uint words[STEP_WORDS], int field, uint column) {
    uint shift = step_bit(field, column) % 32, bits = words[field] >> shift;
    if (FACTORS_STRADDLE) bits |= words[field + 1] << 1 << 31 - shift;
    return float(bits >> column % STRIP / GROUP_COLUMNS * FACTOR_BITS & (1u << FACTOR_BITS) - 1);
}

// What multiplies the levels of a column's group, and what is then added. Both are exact.
vec2 steps_in(uint words[STEP_WORDS], uint column) {
    if (IS_FLOAT) return vec2(1, 0);
    if (SCALE_BITS == 32) return vec2(uintBitsToFloat(words[SCALE]), 0);
    precise vec2 steps = vec2(from_f16(words[SCALE] >> step_bit(SCALE, column) % 32), 0);
    if (MINIMA_AT > 0) steps.y = from_f16(words[MINIMUM_BESIDE_SCALE ? SCALE : MINIMUM] >> step_bit(MINIMUM, column) % 32);
    if (FACTORS_AT > 0) steps.x *= factor_in(words, FACTORS, column) - FACTOR_ZERO;
    if (MINIMUM_FACTORS_AT > 0) steps.y *= factor_in(words, MINIMUM_FACTORS, column);
    return steps;
}

// Each byte less `zero`. Many GPUs convert integers slowly, so a byte goes under an exponent that gives its place the
// worth 1, and that power of two comes off again.
vec4 bytes_less(uint bytes, int zero) {
    const vec2 POWERS = vec2(1 << 23, 1 << 15);
    uvec4 placed = uvec2(bytes, bytes >> 16).xxyy & uvec2(0xff, 0xff00).xyxy;
    precise vec4 values = uintBitsToFloat(placed | floatBitsToUint(POWERS).xyxy) - (POWERS + zero).xyxy;
    return values;
}

uint plane_in(uint word, int bits, uint column) {
    return word >> column / 4 * bits % 8 & ((1u << bits) - 1) * 0x01010101u;
}

uint looked_up(uint indices) {
    uvec4 i = uvec4(indices) >> uvec4(0, 8, 16, 24);
    bvec4 is_odd = bvec4(i & 4u), is_high = bvec4(i & 8u);
    uvec4 words = mix(mix(uvec4(TABLE_0), uvec4(TABLE_1), is_odd), mix(uvec4(TABLE_2), uvec4(TABLE_3), is_odd), is_high);
    uvec4 bytes = (words >> 8 * (i & 3u) & 255u) << uvec4(0, 8, 16, 24);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// The four weights from `column` on. `words` are those of their low and high bits, or of their two pairs of floats.
// What follows a row's `end` may be any bits, but is given as finite numbers.
vec4 weights_in(uvec2 words, vec2 steps, int column, int end) {
    if (IS_FLOAT) {
        vec4 values = vec4(floats_in(words.x), floats_in(words.y));
        return mix(vec4(0), values, lessThan(ivec4(0, 1, 2, 3), ivec4(end - column)));
    }
    uint bytes = plane_in(words.x, LOW_BITS, column);
    if (HIGH_BITS > 0) bytes |= plane_in(words.y, HIGH_BITS, column) << LOW_BITS;
    vec4 levels = bytes_less(HAS_TABLE ? looked_up(bytes) : bytes, ZERO);
    return MINIMA_AT > 0 ? fma(levels, steps.xxxx, steps.yyyy) : levels * steps.x;
}

// Which words of its row's codes a quad needs.
uvec2 quad_words(int column, int end) {
    if (IS_FLOAT) return uvec2(column, min(column + 2, end - 1)) / 2;
    return uvec2(code_word(false, column), code_word(true, column));
}
const bool HAS_SECOND_WORD = IS_FLOAT || HIGH_BITS > 0;

struct Strip {
    uint low[16], high[2], steps[STEP_WORDS]; // only those that the format has take registers
};

// Past the matrix's edges, which are at `ends`, its weights are zeros.
Strip fetch_strip(int row, int column, ivec2 ends) {
    Strip strip;
    [[unroll]] for (int i = 0; i < 16; i++) strip.low[i] = 0;
    [[unroll]] for (int i = 0; i < 2; i++) strip.high[i] = 0;
    [[unroll]] for (int i = 0; i < STEP_WORDS; i++) strip.steps[i] = 0;
    if (row < ends.x && column < ends.y) {
        int low = in_panels(row, code_word(false, column), CODE_STRIDE), last = (ends.y - 1 - column) >> 1;
        int high = in_panels(row, code_word(true, column), CODE_STRIDE);
        [[unroll]] for (int i = 0; i < LOW_BITS; i++) strip.low[i] = codes(low + (IS_FLOAT ? min(i, last) : i) * PANEL);
        [[unroll]] for (int i = 0; i < 2; i++)
            if (i < HIGH_BITS) strip.high[i] = codes(high + i * PANEL);
        [[unroll]] for (int i = 0; i < STEP_WORDS; i++)
            if (has_step_word(i)) strip.steps[i] = scales(in_panels(row, step_word(i, column), SCALE_STRIDE));
    }
    return strip;
}

// Of the strip that begins at `column`.
void unpack(Strip strip, int column, int end, out vec4 quads[STRIP_QUADS]) {
    uint first = uint(column) / STRIP * STRIP;
    vec2 steps[2] = {steps_in(strip.steps, first), steps_in(strip.steps, first | 16)};
    [[unroll]] for (int i = 0; i < STRIP_QUADS; i++) {
        uvec2 words = uvec2(strip.low[i * LOW_BITS / 8], IS_FLOAT ? strip.low[2 * i + 1] : strip.high[i * HIGH_BITS / 8]);
        quads[i] = weights_in(words, steps[GROUP_COLUMNS < STRIP ? i / 4 : 0], 4 * i, end - column);
    }
}
