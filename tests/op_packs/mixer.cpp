#include <uzaleat.hpp>

using namespace uz;

Tensor forward(Tensor tokens) {
    Tensor x = embedding(param("embed", {V, H}, Std(1.0)), tokens);
    Tensor scale = op_results("split", {x, Shape{1, H - 1}}, 2).at(0);
    return op("mix_in_c", x, param("head", {H, V}), scale, named("gain", 2));
}

UZALEAT_FORWARD(forward)
