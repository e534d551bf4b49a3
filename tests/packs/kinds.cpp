// A forward pass that first tries the wrapper's conversions, and fails if one gives a wrong value.
#include <uzaleat.hpp>

using namespace uz;

void expect(const char *what, const Tensor &x, const std::vector<float> &values) { require(x.read() == values, what); }

template <class Body> bool throws(Body body) {
    try {
        body();
    } catch (const Error &) {
        return true;
    }
    return false;
}

Tensor forward(Tensor tokens) {
    setting("count", 1), setting("gain", 1.0), setting("style", "plain"), setting("tied", false);

    Tensor x = arange(4);
    expect("a number first", maximum(2, x), {2, 2, 2, 3});
    expect("operators", 1 - x * 2 + (x > 2) - (2 >= x), {0, -2, -4, -4});
    expect("a size_t", x * sum(ones({2, 3}), size_t{0}).read()[0], {0, 2, 4, 6});
    expect("nil and a name", sum(reshape(x, {2, 2}), nullptr, named("keepdims", false)), {6});
    auto [low, high] = split<2>(x);
    expect("a list", concat({high, low}), {2, 3, 0, 1});
    expect("lengths", split(x, {1, 3})[1], {1, 2, 3});

    Tensor w = variable({4});
    assign({w}, {x});
    expect("a gradient", grad(sum(square(w)), {w})[0], {0, 2, 4, 6});
    require(to_int(x).read<int>() == std::vector<int>{0, 1, 2, 3}, "ints");
    require(throws([&] { x.read<int>(); }), "floats were read as ints");
    require(throws([&] { x + ones({3}); }), "the host's error was lost");

    return embedding(param("table", {V, V}), tokens);
}

UZALEAT_FORWARD(forward)
