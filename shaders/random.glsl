// A hash of the seed, the step, an op's salt and an element's place in the whole batch. The shader binds `random`.
uint scramble(uint bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352du;
    bits = (bits ^ bits >> 15) * 0x846ca68bu;
    return bits ^ bits >> 16;
}

uint random_bits(uint salt, uint per_token, uint element) {
    uint key = scramble(scramble(scramble(random(0)) + random(1)) + salt);
    return scramble((random(2) * per_token + element) * 0x9e3779b1u ^ key);
}
