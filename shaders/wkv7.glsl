// What the sweeps of RWKV-7 share; graph/ops/wkv7.py has the maths. x is [tokens, 6, heads, width].
//
// A workgroup takes one head of one segment through its tokens. Each thread holds a line of the head's matrix, a row or
// a column, in registers. The tokens' vectors pass through shared memory, a chunk at a time, padded with zeros.
// A launch covers one `lap` of each segment, and a longer segment hands its matrix on to the next launch in `held`.
// The including shader has `x`, `segments` and `held`, and defines `fetch` and `take_token`.
layout(constant_id = 1) const int CHUNK = 4;
layout(constant_id = 2) const int VECTORS = 6; // of a token

ARGUMENTS {
    ivec4 token_length, segment_length;
    int heads, width, x_stride, lap, lap_length;
    int grad_stride, slots, instruction;
};

const int R = 0, W = 1, K = 2, V = 3, KAPPA = 4, B = 5;
const int QUADS = THREADS / 4;

shared vec4 staged[CHUNK * VECTORS * QUADS];
vec4 line[QUADS];
int head, start, count; // of this workgroup's segment
int current;            // where the token at hand lies in `staged`

float fetch(int vector, int token, int channel);
void take_token(int token);

int in_x(int vector, int channel) { return (vector * heads + head) * width + channel; }
int in_y(int token, int channel) { return (token * heads + head) * width + channel; }
int of_segment(int column) { return segments(GROUP / heads * 4 + column); }

float fetch_x(int vector, int token, int channel) {
    float value = x(token * x_stride + in_x(vector, channel));
    return vector == W ? exp(value) : value;
}

// Whether this workgroup has tokens in this lap.
bool find_segment() {
    if (GROUP / heads >= live(segment_length)) return false;
    head = GROUP % heads;
    start = clamp(of_segment(0), 0, live(token_length));
    count = min(of_segment(1), live(token_length) - start);
    return lap * lap_length < count;
}

float own(int vector) { return staged[current + vector * QUADS + THREAD / 4][THREAD % 4]; }

// A token changes the line in one pass. With two, Intel's compiler holds it twice, and spills.
#define EACH_QUAD [[unroll]] for (int i = 0; i < QUADS; i++)
#define of(vector) staged[current + (vector) * QUADS + i]

float total(vec4 sum) { return sum.x + sum.y + sum.z + sum.w; }

float times(int vector) {
    vec4 sum = vec4(0);
    EACH_QUAD sum += line[i] * of(vector);
    return total(sum);
}

void stage(int place, int token) {
    int quad = THREAD % QUADS;
    [[unroll]] for (int vector = 0; vector < VECTORS; vector++) {
        vec4 values;
        [[unroll]] for (int i = 0; i < 4; i++) values[i] = fetch(vector, token, min(4 * quad + i, width - 1));
        bvec4 padding = greaterThanEqual(4 * quad + ivec4(0, 1, 2, 3), ivec4(width));
        staged[(place * VECTORS + vector) * QUADS + quad] = mix(values, vec4(0), padding);
    }
}

// Two segments that are longer than a lap start in different laps of the tokens, so each has a slot of its own.
int slot_between_laps() { return start / lap_length; }

// held is [slots, heads, width, width], with the threads along its last axis.
void sweep(bool backwards, int slot, bool resumes, bool keeps) {
    int in_held = (slot * heads + head) * width * width + THREAD;
    [[unroll]] for (int i = 0; i < QUADS; i++) line[i] = vec4(0);
    if ((resumes || lap > 0) && THREAD < width) {
        [[unroll]] for (int i = 0; i < THREADS; i++) {
            float value = held(in_held + min(i, width - 1) * width);
            line[i / 4][i % 4] = i < THREADS - 3 || i < width ? value : 0;
        }
    }

    int end = min(count, (lap + 1) * lap_length);
    int origin = backwards ? start + count - 1 : start, direction = backwards ? -1 : 1;
    for (int done = lap * lap_length; done < end; done += CHUNK) {
        int chunk = min(CHUNK, end - done);
        [[unroll]] for (int i = 0; i < CHUNK; i += 4) {
            int place = i + THREAD / QUADS;
            if (place < chunk) stage(place, origin + direction * (done + place));
        }
        barrier();
        for (int place = 0; place < chunk && THREAD < width; place++) {
            current = place * VECTORS * QUADS;
            take_token(origin + direction * (done + place));
        }
        barrier();
    }

    if ((keeps || end < count) && THREAD < width) {
        [[unroll]] for (int i = 0; i < THREADS; i++)
            if (i < THREADS - 3 || i < width) set_held(in_held + i * width, line[i / 4][i % 4]);
    }
}
