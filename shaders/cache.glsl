// Where a token lies in a cache of [slots, positions, ...]. The including shader has those two in its arguments.
#include "segments.glsl"

// Its slot and position, or -1 for both if its segment does not fit the cache.
ivec2 place_of(int token, int tokens) {
    Segment segment = segment_of(token, tokens);
    int room = positions - (segment.end - segment.start);
    bool fits = uint(segment.slot) < slots && segment.first_position >= 0 && segment.first_position <= room;
    return fits ? ivec2(segment.slot, segment.first_position + token - segment.start) : ivec2(-1);
}
