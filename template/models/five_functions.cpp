// A small network with a fading memory, which does its own learning, generation and saving. For each token:
//
//     hidden = tanh(now[token] + memory)
//     logits = head @ hidden
//     memory = fade * memory + past[token]
//
// Each channel fades at its own pace, so some hold the last token and some the last dozens.
// The host sets H (--hidden) and V (--vocab). `guarded` turns an exception into an error for the host to show.
#include <algorithm>
#include <fstream>
#include <numeric>
#include <random>

#include "uzaleat.hpp"

using uz::guarded, uz::H, uz::require, uz::V;
using Floats = std::vector<float>;

namespace {

enum Table { NOW, PAST, HEAD, TABLES };
Floats weights, squares;  // [TABLES, V, H]; `squares` has Adagrad's sums of squared gradients
Floats fade, memory;      // [H]
std::mt19937_64 generator;

float *row(Floats &tables, Table table, int token) { return &tables[(size_t(table) * V + token) * H]; }

void add_to(float *sum, const float *values, float factor = 1) {
    std::transform(sum, sum + H, values, sum, [factor](float a, float b) { return a + factor * b; });
}

// Takes one token into the memory, and returns the hidden values.
Floats read_token(int token) {
    Floats hidden(H);
    for (int i = 0; i < H; i++) {
        hidden[i] = std::tanh(row(weights, NOW, token)[i] + memory[i]);
        memory[i] = fade[i] * memory[i] + row(weights, PAST, token)[i];
    }
    return hidden;
}

Floats logits_of(const Floats &hidden) {
    Floats logits(V);
    for (int v = 0; v < V; v++)
        logits[v] = std::transform_reduce(hidden.begin(), hidden.end(), row(weights, HEAD, v), 0.f);
    return logits;
}

Floats softmax(Floats values, float temperature = 1) {
    float top = *std::max_element(values.begin(), values.end()), total = 0;
    for (float &value : values) total += value = std::exp((value - top) / temperature);
    for (float &value : values) value /= total;
    return values;
}

float loss_of(float probability) { return -std::log(std::max(probability, 1e-30f)); }

int draw(const Floats &logits, float temperature, float top_p) {
    std::vector<int> order(V);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    if (temperature == 0) return order[0];
    Floats probabilities = softmax(logits, temperature), kept;
    for (float total = 0; total < top_p && kept.size() < order.size(); total += kept.back())
        kept.push_back(probabilities[order[kept.size()]]);
    return order[std::discrete_distribution<>(kept.begin(), kept.end())(generator)];
}

// Moves the weights and Adagrad's sums to or from a file.
template <class Stream, class Move> void transfer(Stream file, Move move) {
    for (Floats *values : {&weights, &squares})
        (file.*move)(reinterpret_cast<char *>(values->data()), values->size() * sizeof(float));
    file.close();
    require(file.good(), "the weights could not be written or read in full");
}

}  // namespace

// ---- The five functions ----

void model_init(int, int, int, int, int, int, int, int) {
    guarded([] {
        squares = weights = Floats(size_t(TABLES) * V * H);
        std::normal_distribution<float> noise(0, 0.02f);
        for (float &weight : weights) weight = noise(generator);
        memory = fade = Floats(H);
        for (int i = 1; i < H; i++) fade[i] = 1 - std::pow(0.03f, float(i) / (H - 1));
    });
}

float model_train_step(const int *input, const int *target, int seq_len, float learning_rate, ModelMetrics *metrics) {
    return guarded([&] {
        std::vector<Floats> hiddens;
        memory.assign(H, 0);
        for (int t = 0; t < seq_len; t++) hiddens.push_back(read_token(input[t]));

        Floats gradients(weights.size()), d_memory(H);
        float loss = 0;
        for (int t = seq_len - 1; t >= 0; t--) {
            const Floats &hidden = hiddens[t];
            Floats errors = softmax(logits_of(hidden)), d_hidden(H);
            loss += loss_of(errors[target[t]]) / seq_len;
            errors[target[t]] -= 1;  // now the gradient of the logits
            for (int v = 0; v < V; v++) {
                add_to(row(gradients, HEAD, v), hidden.data(), errors[v]);
                add_to(d_hidden.data(), row(weights, HEAD, v), errors[v]);
            }
            add_to(row(gradients, PAST, input[t]), d_memory.data());
            for (int i = 0; i < H; i++) {
                float d_sum = d_hidden[i] * (1 - hidden[i] * hidden[i]);
                row(gradients, NOW, input[t])[i] += d_sum;
                d_memory[i] = fade[i] * d_memory[i] + d_sum;
            }
        }

        for (size_t i = 0; i < weights.size(); i++) {
            squares[i] += gradients[i] * gradients[i];
            weights[i] -= learning_rate * gradients[i] / std::sqrt(squares[i] + 1);
        }
        metrics->step++;
        return metrics->loss = loss;
    });
}

int model_generate(const int *prompt, int prompt_len, int *output, int max_tokens, float temperature, float top_p) {
    return guarded([&] {
        Floats hidden = memory = Floats(H);
        for (int t = 0; t < prompt_len; t++) hidden = read_token(prompt[t]);
        for (int t = 0; t < max_tokens; t++) {
            output[t] = draw(logits_of(hidden), temperature, top_p);
            hidden = read_token(output[t]);
        }
        return max_tokens;
    });
}

void model_save(const char *path) {
    guarded([&] { transfer(std::ofstream(path, std::ios::binary), &std::ofstream::write); });
}

void model_load(const char *path) {
    guarded([&] { transfer(std::ifstream(path, std::ios::binary), &std::ifstream::read); });
}

// ---- Extensions: each may be left out, and `uzaleat check` says what that costs ----

const uz::Defaults defaults{{"hidden", 64}, {"context", 64}, {"vocab", 1024}, {"lr", 0.2}};

void model_seed(uint64_t seed) { generator.seed(seed); }

void model_score(const int *input, const int *target, const int *bounds, int segments, float *losses) {
    guarded([&] {
        for (int segment = 0; segment < segments; segment++) {
            memory.assign(H, 0);
            for (int t = bounds[segment]; t < bounds[segment + 1]; t++) {
                Floats hidden = read_token(input[t]);
                if (target[t] >= 0) losses[t] = loss_of(softmax(logits_of(hidden))[target[t]]);
            }
        }
    });
}

void model_logits(const int *tokens, int count, int position, float *logits) {
    guarded([&] {
        if (position == 0) memory.assign(H, 0);
        for (int t = 0; t < count - 1; t++) read_token(tokens[t]);
        std::copy_n(logits_of(read_token(tokens[count - 1])).begin(), V, logits);
    });
}

UZALEAT_PLUGIN()
