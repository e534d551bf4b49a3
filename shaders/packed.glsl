// The rounding of activations in graph/ops/quantized.py.
const int BLOCK = 64, BLOCK_WORDS = BLOCK / 4, MOST_CODE = 127;
const float MIN_REACH = 1e-30;

// A reach is compared by its bits, in which a NaN is larger than any number.
float wider(float a, float b) { return uintBitsToFloat(max(floatBitsToUint(a), floatBitsToUint(b))); }

float reach_of(vec4 x) {
    uvec4 each = floatBitsToUint(x) & 0x7fffffffu;
    uvec2 pairs = max(max(each.xz, each.yw), floatBitsToUint(x.xz + x.yw) & 0x7fffffffu);
    return uintBitsToFloat(max(pairs.x, pairs.y));
}

vec4 codes_for(vec4 x, float reach) {
    precise vec4 scaled = x * (MOST_CODE / reach);
    return roundEven(scaled);
}

float step_for(float reach) {
    precise float step = reach / MOST_CODE;
    return floatBitsToUint(reach) < 0x7f800000u ? step : uintBitsToFloat(0x7fc00000u);
}
