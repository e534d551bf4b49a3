// The model of tests/training/test_metrics.py, which asks of its training all that a forward pass can.
#include "uzaleat.hpp"

using namespace uz;

Tensor forward(Tensor tokens) {
    Tensor step = training_step();
    Tensor x = embedding(param("embed", {V, H}, Std(1.0)), tokens);
    x = x * rand_like(x);
    x += randn_like(x) * is_training() / (1 + step);
    log_metric("self", step);
    log_metric("scored", training_targets(1) >= 0);
    return matmul(x, param("head", {H, V}));
}

UZALEAT_FORWARD(forward)
