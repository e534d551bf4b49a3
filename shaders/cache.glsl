// Where a token lies in a cache of [slots, places, ...], which is a ring: position p lies at p % places.
// The including shader has those two and `window` in its arguments.
#include "segments.glsl"

// Its slot and position; or -1 for both, if the cache has no room for its segment and for all that this sees.
ivec2 place_of(int token, int tokens) {
    Segment segment = segment_of(token, tokens);
    int first = segment.first_position, count = segment.end - segment.start;
    bool fits = uint(segment.slot) < slots && uint(first) <= 0x7fffffff - count && min(first, window - 1) <= places - count;
    return fits ? ivec2(segment.slot, first + token - segment.start) : ivec2(-1);
}
