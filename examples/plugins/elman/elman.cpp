// Elman's recurrent network, in plain C++ with no header of uzaLEAT's:
//
//     state  = tanh(embed[token] + recur @ state)
//     logits = head @ state
//
// It learns by backpropagation through time, with Adam. Without pip:
//
//     g++ -O3 -march=native -fPIC -shared elman.cpp -o libelman.so
//     uzaleat train --model-so ./libelman.so --data notes.txt
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

struct ModelMetrics {
    uint64_t step;
    float loss, ppl;
    uint64_t fl_updates, gpu_calls, cpu_fallbacks;
    char custom_info[256];
};

namespace {

using Vector = std::vector<float>;
std::mt19937 rng;
uint64_t steps;
const char *failure;

// A matrix of weights, with their gradients and Adam's two averages.
struct Matrix {
    size_t rows = 0, columns = 0;
    Vector value, gradient, mean, variance;

    void start(size_t new_rows, size_t new_columns, float deviation) {
        rows = new_rows, columns = new_columns;
        value = gradient = mean = variance = Vector(rows * columns);
        std::generate(value.begin(), value.end(), [&] { return std::normal_distribution<float>(0, deviation)(rng); });
    }

    Vector times(const Vector &x) const {
        Vector y(rows);
        for (size_t r = 0; r < rows; r++) y[r] = std::transform_reduce(x.begin(), x.end(), &value[r * columns], 0.f);
        return y;
    }

    // For y = times(x): adds to this matrix's gradient, and to that of x.
    void backward(const Vector &x, const Vector &dy, Vector &dx) {
        for (size_t r = 0; r < rows; r++) {
            float slope = dy[r], *sums = &gradient[r * columns], *weights = &value[r * columns];
            for (size_t c = 0; c < columns; c++) sums[c] += slope * x[c];
            for (size_t c = 0; c < columns; c++) dx[c] += slope * weights[c];
        }
    }

    void update(float rate) {
        rate *= std::sqrt(1 - std::pow(0.99, steps)) / (1 - std::pow(0.9, steps));
        for (size_t i = 0; i < value.size(); i++) {
            float g = gradient[i] + 1e-12f;  // keeps an unused row's averages from the slow numbers next to zero
            mean[i] += 0.1f * (g - mean[i]);
            variance[i] += 0.01f * (g * g - variance[i]);
            value[i] -= rate * mean[i] / (std::sqrt(variance[i]) + 1e-6f);
            gradient[i] = 0;
        }
    }
} embed, recur, head;

Vector next_state(const Vector &state, int token) {
    Vector next = recur.times(state);
    for (size_t i = 0; i < next.size(); i++) next[i] = std::tanh(next[i] + embed.value[token * next.size() + i]);
    return next;
}

Vector predict(const Vector &state, float temperature) {
    Vector p = head.times(state);
    float most = *std::max_element(p.begin(), p.end());
    for (float &x : p) x = temperature > 0 ? std::exp((x - most) / temperature) : x == most;
    float sum = std::reduce(p.begin(), p.end());
    for (float &x : p) x /= sum;
    return p;
}

int sample(Vector p, float top_p) {
    Vector sorted = p;
    std::sort(sorted.begin(), sorted.end(), std::greater<>());
    size_t last = 0;
    while (last + 1 < sorted.size() && (top_p -= sorted[last]) > 0) last++;
    std::replace_if(p.begin(), p.end(), [&](float x) { return x < sorted[last]; }, 0.f);
    return std::discrete_distribution<>(p.begin(), p.end())(rng);
}

// `io` is fread or fwrite.
template <class Io> void use_file(const char *path, const char *mode, Io io) {
    FILE *file = std::fopen(path, mode);
    bool good = file && io(&steps, sizeof steps, 1, file);
    for (Matrix *m : {&embed, &recur, &head})
        for (Vector *v : {&m->value, &m->mean, &m->variance}) good = good && io(v->data(), 4 * v->size(), 1, file);
    if ((file && std::fclose(file)) || !good) failure = "the file of weights is missing or cut short";
}

}  // namespace

extern "C" {

void model_init(int hidden_size, int, int vocab_size, int, int, int, int, int) {
    steps = 0;
    embed.start(vocab_size, hidden_size, 0.5f);
    recur.start(hidden_size, hidden_size, 0.5f / std::sqrt(hidden_size));
    head.start(vocab_size, hidden_size, 0.01f);
}

float model_train_step(const int *input, const int *target, int seq_len, float learning_rate, ModelMetrics *metrics) {
    size_t width = recur.rows;
    std::vector<Vector> states{Vector(width)};
    for (int t = 0; t < seq_len; t++) states.push_back(next_state(states[t], input[t]));

    float loss = 0;
    Vector d_state(width);
    for (int t = seq_len; t--;) {
        Vector d_logits = predict(states[t + 1], 1), d_before(width);
        loss -= std::log(d_logits[target[t]] + 1e-30f) / seq_len;
        d_logits[target[t]] -= 1;
        head.backward(states[t + 1], d_logits, d_state);
        for (size_t i = 0; i < width; i++) {
            d_state[i] = std::clamp(d_state[i] * (1 - states[t + 1][i] * states[t + 1][i]), -5.f, 5.f);
            embed.gradient[input[t] * width + i] += d_state[i];
        }
        recur.backward(states[t], d_state, d_before);
        d_state = d_before;
    }

    steps++;
    embed.update(5 * learning_rate), recur.update(learning_rate / 5), head.update(learning_rate);
    *metrics = {steps, loss, std::exp(loss), 0, 0, 0, {}};
    std::snprintf(metrics->custom_info, sizeof metrics->custom_info, "%d tokens back through time", seq_len);
    return loss;
}

int model_generate(const int *prompt, int prompt_len, int *output, int max_tokens, float temperature, float top_p) {
    Vector state = std::accumulate(prompt, prompt + prompt_len, Vector(recur.rows), next_state);
    for (int t = 0; t < max_tokens; t++) {
        output[t] = sample(predict(state, temperature), top_p);
        state = next_state(state, output[t]);
    }
    return max_tokens;
}

void model_save(const char *path) { use_file(path, "wb", std::fwrite); }
void model_load(const char *path) { use_file(path, "rb", std::fread); }

// Those five are enough. These three give it repeatable runs, errors, and defaults that suit it.
void model_seed(uint64_t seed) { rng.seed(seed); }
const char *model_last_error() { return failure; }
const char *model_describe() { return R"({"defaults": {"hidden": 64, "context": 64, "vocab": 1024, "lr": 0.005}})"; }

// And with these, it can join a --cluster.
size_t model_get_weight_count() { return embed.value.size() + recur.value.size() + head.value.size(); }

void model_get_weights(float *weights, size_t) {
    for (Matrix *m : {&embed, &recur, &head}) weights = std::copy(m->value.begin(), m->value.end(), weights);
}

void model_set_weights(const float *weights, size_t) {
    for (Matrix *m : {&embed, &recur, &head})
        for (float &value : m->value) value = *weights++;
}

}  // extern "C"
