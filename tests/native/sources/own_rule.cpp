// The five functions on the host table: a table of logits, which plain gradient descent trains.
#include <algorithm>
#include <fstream>
#include <uzaleat.hpp>

using namespace uz;

const Defaults defaults{{"lr", 20}, {"hidden", 1}, {"layers", 1}};
static Tensor table() { return param("table", {V, V}, Std(0.01)); }

UZALEAT_PLUGIN()

void model_init(int, int, int, int, int, int, int, int) {
    guarded([] { require(setting("copies", 1) > 0, "copies must be above zero"); });
}

float model_train_step(const int *input, const int *target, int length, float rate, ModelMetrics *) {
    return guarded([&] {
        Tensor loss = mean(cross_entropy(embedding(table(), tensor(input, length)), tensor(target, length)));
        float before = loss.read()[0];
        assign({table()}, {table() - rate * grad(loss, {table()})[0]});
        return before;
    });
}

int model_generate(const int *prompt, int length, int *output, int max_tokens, float, float) {
    return guarded([&] {
        for (int i = 0, last = prompt[length - 1]; i < max_tokens; i++) {
            auto logits = embedding(table(), tensor(&last, 1)).read();
            output[i] = last = std::max_element(logits.begin(), logits.end()) - logits.begin();
        }
        return max_tokens;
    });
}

void model_save(const char *path) {
    guarded([&] {
        auto values = table().read();
        std::ofstream(path, std::ios::binary).write((const char *)values.data(), values.size() * sizeof(float));
    });
}

void model_load(const char *path) {
    guarded([&] {
        std::vector<float> values(V * V);
        std::ifstream(path, std::ios::binary).read((char *)values.data(), values.size() * sizeof(float));
        table().upload(values.data(), values.size());
    });
}
