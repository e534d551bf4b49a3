// The logits are 1 at a hash of the last two ids, and 1 more everywhere after the id 7.
#include <uzaleat.hpp>

using namespace uz;

Tensor forward(Tensor tokens) {
    Tensor hash = (tokens * 6364136223846793005 xor shift(tokens) * 31337) % V;
    Tensor flags = reshape((tokens == 7) - (7 != tokens) * 0, {-1, 1});
    return (reshape(hash, {-1, 1}) == arange(V)) + flags + param("bias", {V}, Fill(0), Lr(1e-30));
}

UZALEAT_FORWARD(forward)
