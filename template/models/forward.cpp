// A small transformer. This is only its forward pass: uzaLEAT supplies the gradients, the optimiser and decoding.
// The host sets H (--hidden), L (--layers) and V (--vocab). An activation is [tokens, ...], with no batch axis.
#include "uzaleat.hpp"

using namespace uz;

const Defaults defaults{{"beta1", 0.8}};
int heads() { return setting("heads", 2); }  // --set heads=4

// With a gain of 0, the layer starts by adding nothing.
Tensor linear(std::string name, Tensor x, int width, double gain = 1) {
    auto inputs = shape(x).back();
    return matmul(x, param(name, {inputs, width}, Std(gain / std::sqrt(inputs))));
}

Tensor attend(std::string name, Tensor x) {
    auto [q, k, v] = split<3>(reshape(linear(name + ".qkv", x, 3 * H), {-1, heads(), -1}));
    Tensor mixed = attention(rope(q), rope(k), v);
    return linear(name + ".out", reshape(mixed, {-1, H}), H, 0);
}

Tensor feed_forward(std::string name, Tensor x) {
    return linear(name + ".down", gelu(linear(name + ".up", x, 4 * H)), H, 0);
}

// From token ids [tokens] to the logits of each next token [tokens, V].
Tensor forward(Tensor tokens) {
    require(heads() > 0 && H % (2 * heads()) == 0, "--hidden must be a multiple of twice the setting `heads`");
    Tensor x = embedding(param("embed", {V, H}, Std(1), Lr(30)), tokens);  // a row is seldom used, so it learns faster
    for (int l = 0; l < L; l++) {
        std::string name = "layers." + std::to_string(l);
        x += attend(name, rms_norm(x));
        x += feed_forward(name, rms_norm(x));
    }
    return linear("head", rms_norm(x), V, 0);
}

UZALEAT_FORWARD(forward)
