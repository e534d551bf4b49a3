// Finding a token's segment. The including shader has `segments` [count, 4] and the argument `segment_length`.
struct Segment {
    int start, end, first_position, slot;
};

// Whatever the table says, the result holds the token, and lies within the `tokens` that are live.
Segment segment_of(int token, int tokens) {
    int low = 0, high = live(segment_length) - 1;
    while (low < high) {
        int middle = (low + high + 1) >> 1;
        if (segments(4 * middle) <= token) low = middle;
        else high = middle - 1;
    }
    int start = clamp(segments(4 * low), 0, token);
    int end = start + clamp(segments(4 * low + 1), token + 1 - start, tokens - start);
    return Segment(start, end, segments(4 * low + 2), segments(4 * low + 3));
}
