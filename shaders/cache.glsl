// Where a token lies in a cache of [places, ...]. Slot i has the places from bounds[i] to bounds[i + 1], as a ring.
// The including shader has `bounds` [slots + 1], and `slots`, `places` and `window` in its arguments.
#include "segments.glsl"

struct Place {
    int ring, size, position; // the token lies at ring + position % size
};

// Its size is 0 if the cache has no room for the token's segment and for all that this sees.
Place place_of(int token, int tokens) {
    Segment segment = segment_of(token, tokens);
    int first = segment.first_position, count = segment.end - segment.start, slot = clamp(segment.slot, 0, slots - 1);
    int ring = bounds(slot), end = bounds(slot + 1);
    bool is_within = slot == segment.slot && uint(end) <= places && uint(ring) <= end;
    bool fits = is_within && uint(first) <= 0x7fffffff - count && min(first, window - 1) <= end - ring - count;
    return Place(ring, fits ? end - ring : 0, first + token - segment.start);
}
