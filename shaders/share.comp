// source and target: dense, of any type. Copies one turn's share; the host moves a binding's offset from turn to turn.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "kernel.glsl"

READS(0, int, source)
WRITES(1, int, target)

ARGUMENTS { int count; };

void main() {
    if (ELEMENT < count) set_target(ELEMENT, source(ELEMENT));
}
