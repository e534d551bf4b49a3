// A transformer whose feed-forward layers are a mixture of --num-experts small ones, on the host's tensors.
// A router sends each token to two of them. An extra loss keeps it from sending all tokens to the same two.
#include <uzaleat.hpp>

using namespace uz;

constexpr int HEAD_WIDTH = 16;

Tensor project(const std::string &name, const Tensor &x, int width) {
    return matmul(x, param(name, {shape(x)[1], width}));
}

Tensor attention_layer(const std::string &name, const Tensor &x) {
    auto heads = [&](const char *part) { return reshape(project(name + part, x, H), {TOKENS, -1, HEAD_WIDTH}); };
    Tensor q = rope(rms_norm(heads(".q"))), k = rope(rms_norm(heads(".k")));
    return project(name + ".out", reshape(attention(q, k, heads(".v")), {TOKENS, H}), H);
}

// Only the chosen experts are computed. `shares` and `ids` are [tokens, chosen].
Tensor mixture(const std::string &name, const Tensor &x, const Tensor &shares, const Tensor &ids) {
    Tensor hidden = silu(expert_matmul(x, param(name + ".up", {num_experts, H, 2 * H}), ids));
    Tensor answers = expert_matmul(hidden, param(name + ".down", {num_experts, 2 * H, H}), ids);
    return sum(answers * reshape(shares, {TOKENS, -1, 1}), 1);
}

// About 1 when the experts get equal shares of the tokens, and more when the router favours the busy ones.
Tensor imbalance(const Tensor &odds, const Tensor &ids) {
    Tensor load = mean(mean(equal(reshape(ids, {TOKENS, -1, 1}), arange(num_experts)), 1), 0);
    return num_experts * sum(load * mean(odds, 0));
}

Result forward(Tensor tokens) {
    require(H % HEAD_WIDTH == 0, "--hidden must be a multiple of 16");
    Tensor x = embedding(param("embed", {V, H}, Std(0.3), Lr(10)), tokens), penalty = zeros({});
    for (int l = 0; l < L; l++) {
        std::string name = "layers." + std::to_string(l);
        x += attention_layer(name, rms_norm(x));
        Tensor normed = rms_norm(x), odds = softmax(project(name + ".router", normed, num_experts));
        auto [shares, ids] = top_k(odds, std::min(num_experts, 2));
        x += mixture(name, normed, shares, ids);
        penalty += imbalance(odds, ids);
    }
    return {project("head", rms_norm(x), V), setting("router_penalty", 0.01) * penalty};
}

UZALEAT_FORWARD(forward)
