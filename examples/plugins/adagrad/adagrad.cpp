// A network that reads the last two tokens, and learns by Adagrad. The host computes its loss and gradient, on any
// device. On a GPU the update is a shader of the pack's own, update.comp; on the CPU it is the same maths in host ops.
#include <fstream>
#include <uzaleat.hpp>

#include "update.h"  // update_spirv, which meson makes from update.comp

using namespace uz;

namespace {

const Defaults defaults{{"hidden", 64}, {"context", 64}, {"vocab", 1024}, {"lr", 0.2}};

Tensor weights, squares, slopes;  // each [3 * V, H]; `squares` has the sums of squared gradients
int last_read;                    // by model_logits

// The logits after each of `count` tokens, the first of which follows `before`.
Tensor predict(int before, const int *tokens, int count) {
    std::vector<int> earlier{before};
    earlier.insert(earlier.end(), tokens, tokens + count - 1);
    auto [now, past, head] = split<3>(weights, 0);
    Tensor hidden = tanh(embedding(now, tensor(tokens, count)) + embedding(past, tensor(earlier.data(), count)));
    return matmul(hidden, transpose(head));
}

void update_in_ops(const Tensor &slope, float rate) {
    Tensor sums = squares + square(slope);
    assign({weights, squares}, {weights - rate * slope * rsqrt(sums + 1), sums});
}

void update_in_shader(const Tensor &slope, float rate) {
    assign({slopes}, {slope});  // a result is lazy and has no memory, so a shader takes only variables
    struct { uint32_t count; float rate; } step{3u * V * H, rate};
    uint32_t groups = std::min((step.count + 127) / 128, 65535u);  // the most that every device allows
    dispatch(update_spirv, {weights, squares, slopes}, step, groups);
}

}  // namespace

void model_init(int, int, int, int, int, int, int, int) {
    guarded([] {
        weights = param("weights", {3 * V, H}, Std(0.02));
        squares = variable({3 * V, H});
        if (on_gpu()) slopes = variable({3 * V, H});
    });
}

float model_train_step(const int *input, const int *target, int seq_len, float learning_rate, ModelMetrics *) {
    return guarded([&] {
        Tensor loss = sum(cross_entropy(predict(0, input, seq_len), tensor(target, seq_len)));
        float before = loss.read()[0] / seq_len;
        (on_gpu() ? update_in_shader : update_in_ops)(grad(loss, {weights})[0], learning_rate);
        return before;
    });
}

// With this extension the host does the sampling, so model_generate can keep to the likeliest token.
void model_logits(const int *tokens, int count, int position, float *logits) {
    guarded([&] {
        int before = count > 1 ? tokens[count - 2] : position ? last_read : 0;
        last_read = tokens[count - 1];
        std::copy_n(predict(before, &last_read, 1).read().begin(), V, logits);
    });
}

int model_generate(const int *prompt, int prompt_len, int *output, int max_tokens, float, float) {
    return guarded([&] {
        int before = prompt_len > 1 ? prompt[prompt_len - 2] : 0, last = prompt[prompt_len - 1];
        for (int i = 0; i < max_tokens; i++) {
            auto logits = predict(before, &last, 1).read();
            output[i] = std::max_element(logits.begin(), logits.end()) - logits.begin();
            before = std::exchange(last, output[i]);
        }
        return max_tokens;
    });
}

void model_save(const char *path) {
    guarded([&] {
        std::ofstream file(path, std::ios::binary);
        for (const Tensor &table : {weights, squares}) {
            std::vector<float> values = table.read();
            file.write(reinterpret_cast<char *>(values.data()), values.size() * sizeof(float));
        }
        require(file.flush().good(), "the weights could not be written");
    });
}

void model_load(const char *path) {
    guarded([&] {
        std::ifstream file(path, std::ios::binary);
        std::vector<float> values(size_t(3) * V * H);
        for (const Tensor &table : {weights, squares}) {
            file.read(reinterpret_cast<char *>(values.data()), values.size() * sizeof(float));
            require(file.good(), "the weights are cut short");
            table.upload(values.data(), values.size());
        }
    });
}

UZALEAT_PLUGIN()
