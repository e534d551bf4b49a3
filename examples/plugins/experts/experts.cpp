// A transformer whose feed-forward layers are a mixture of --num-experts small ones, on the host's tensors.
// A router weighs the experts for each token. An extra loss keeps it from settling on a few of them too early.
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

// The experts lie side by side in two matrices, so all run at once, and a share scales its expert's hidden values.
Tensor mixture(const std::string &name, const Tensor &x, const Tensor &shares) {
    Tensor hidden = reshape(silu(project(name + ".up", x, num_experts * H)), {TOKENS, num_experts, H});
    hidden *= reshape(shares, {TOKENS, num_experts, 1});
    return project(name + ".down", reshape(hidden, {TOKENS, -1}), H);
}

Result forward(Tensor tokens) {
    require(H % HEAD_WIDTH == 0, "--hidden must be a multiple of 16");
    Tensor x = embedding(param("embed", {V, H}, Std(0.3), Lr(10)), tokens), penalty = zeros({});
    for (int l = 0; l < L; l++) {
        std::string name = "layers." + std::to_string(l);
        x += attention_layer(name, rms_norm(x));
        Tensor normed = rms_norm(x), scores = project(name + ".router", normed, num_experts);
        x += mixture(name, normed, softmax(scores));
        penalty += mean(square(scores), nullptr);
    }
    return {project("head", rms_norm(x), V), setting("router_penalty", 0.001) * penalty};
}

UZALEAT_FORWARD(forward)
