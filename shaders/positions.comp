// segments [count, 4]. positions [tokens].
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, segments)
WRITES(1, int, positions)

ARGUMENTS { ivec4 token_length, segment_length; };
#include "segments.glsl"

void main() {
    int token = ELEMENT, tokens = live(token_length);
    if (token >= tokens) return;
    Segment segment = segment_of(token, tokens);
    set_positions(token, segment.first_position + token - segment.start);
}
