// From a scaled dot product to a score: the soft cap, and then ALiBi.
// The including shader has the constants CAPPED and ALIBI, and the argument `cap`.

// As hyperbolic_tangent of functions.glsl, at a third of its cost. The built-in exp errs only where that cannot show.
float quick_tanh(float x) {
    float z = x * x, series = x + x * z * (-1.0 / 3 + z * (2.0 / 15 + z * (-17.0 / 315 + z * (62.0 / 2835))));
    return z >= 0.0625 ? 1 - 2 / (exp(2 * min(x, 20)) + 1) : series;
}

// The score, and its derivative by the product.
vec2 score_of(float product, float slope, float distance) {
    float share = CAPPED ? quick_tanh(product * (1 / cap)) : 0, score = CAPPED ? cap * share : product;
    return vec2(ALIBI ? score - slope * abs(distance) : score, 1 - share * share);
}
