// A forward pass with a scan. With --set wrong=true, its step throws.
#include <uzaleat.hpp>

using namespace uz;

Tensor forward(Tensor tokens) {
    auto step = [](Tensor h, Tensor x) {
        require(!setting("wrong", false), "thrown within the step");
        Tensor next = tanh(matmul(h, param("u", {H, H}, Std(0.1))) + x);
        return std::pair{next, next};
    };
    Tensor y = scan(step, zeros({H}), embedding(param("embed", {V, H}, Std(1.0)), tokens));
    return matmul(y, param("head", {H, V}));
}

UZALEAT_FORWARD(forward)
