// A C++17 wrapper of the host table, in which a forward pass reads as it does in GUTR:
//
//     using namespace uz;
//
//     Tensor forward(Tensor tokens) {
//         Tensor x = embedding(param("embed", {V, H}, Std(1.0)), tokens);
//         return matmul(rms_norm(x), param("head", {H, V}, Std(0)));
//     }
//
//     UZALEAT_FORWARD(forward)
//
// A failure is an exception in here. The export macros turn it into model_last_error, so none reaches the host.
#ifndef UZALEAT_HPP
#define UZALEAT_HPP

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <locale>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "uzaleat.h"

// Hidden, or the loader would share these variables between all the plugins of a process.
#define UZALEAT_LOCAL __attribute__((visibility("hidden")))

namespace uz {

// ---- Sizes, settings and defaults ----

// They are set before model_init runs.
UZALEAT_LOCAL inline int H, L, V, ctx_len, tt_rank, proj_rank, num_experts, window_size, update_interval;

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Refuses sizes that do not fit together.
inline void require(bool condition, const std::string &message) {
    if (!condition) throw Error(message);
}

namespace detail {

struct State {
    const UzHost *host = nullptr;
    std::map<std::string, std::string> given, settings, defaults;  // the last two hold JSON
    std::string error, description;
    bool failed = false;
};

// In a function, so that it exists before any global of the plugin asks for it.
UZALEAT_LOCAL inline State &state() {
    static State one;
    return one;
}

inline const UzHost &host() {
    require(state().host, "tensors can be used only after the host has attached its table");
    return *state().host;
}

inline void check(int status) {
    if (status != UZ_OK) throw Error(host().last_error());
}

inline std::string json(const std::string &text) {
    std::string quoted = "\"";
    for (unsigned char c : text) {
        if (c >= ' ' && c != '"' && c != '\\') quoted += static_cast<char>(c);
        else quoted += std::string("\\u00") + "0123456789abcdef"[c >> 4] + "0123456789abcdef"[c & 15];
    }
    return quoted + '"';
}

template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>> std::string json(Number value) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(15);
    text << std::boolalpha << value;
    return text.str();
}

inline std::string json(const std::map<std::string, std::string> &fields) {
    std::string text;
    for (const auto &[name, value] : fields) text += (text.empty() ? "" : ", ") + json(name) + ": " + value;
    return "{" + text + "}";
}

template <class T> T parse(const std::string &name, const std::string &given) {
    std::istringstream text(given);
    text.imbue(std::locale::classic());
    T value{};
    const char *kind =
        std::is_same_v<T, bool> ? "true or false" : std::is_integral_v<T> ? "a whole number" : "a number";
    require(text >> std::boolalpha >> value && (text >> std::ws).eof(),
            "the setting `" + name + "` must be " + kind + ", but was set to `" + given + "`");
    return value;
}

}  // namespace detail

// Declares a value that --set can change: a bool, an int, a double or a std::string. Call it inside a function.
template <class T> T setting(const std::string &name, T value) {
    auto &state = detail::state();
    if (auto given = state.given.find(name); given != state.given.end()) {
        if constexpr (std::is_same_v<T, std::string>) value = given->second;
        else value = detail::parse<T>(name, given->second);
    }
    std::string &text = state.settings[name] = detail::json(value);
    if (std::is_floating_point_v<T> && text.find_first_of(".e") == text.npos) text += ".0";  // or it reads as an int
    return value;
}
inline std::string setting(const std::string &name, const char *value) { return setting(name, std::string(value)); }

// The model's own defaults, as a global: `const Defaults defaults{{"hidden", 64}, {"lr", 0.003}};`
struct Defaults {
    Defaults(std::initializer_list<std::pair<const char *, double>> values) {
        for (const auto &[name, value] : values) detail::state().defaults[name] = detail::json(value);
    }
};

// ---- Tensors ----

using Shape = std::vector<int64_t>;
inline constexpr int64_t TOKENS = UZ_TOKENS;

// Copies share one handle, which is released with the last.
class Tensor {
  public:
    Tensor() = default;

    static Tensor adopt(UzTensor handle) {
        Tensor tensor;
        tensor.handle_ = std::shared_ptr<UzTensor>(new UzTensor(handle), [](UzTensor *ended) {
            if (const UzHost *host = detail::state().host) host->release(*ended);  // after model_cleanup, there is none
            delete ended;
        });
        return tensor;
    }

    UzTensor handle() const { return handle_ ? *handle_ : 0; }

    Shape shape() const {
        Shape dims(UZ_MAX_RANK);
        int rank, dtype;
        detail::check(detail::host().shape(handle(), dims.data(), &rank, &dtype));
        dims.resize(rank);
        return dims;
    }

    // Runs what is pending. T is float, or int for whole numbers.
    template <class T = float> std::vector<T> read() const {
        require_type<T>();
        size_t count = 1;
        for (int64_t length : shape()) count *= length > 0 ? length : 1;
        std::vector<T> values(count);
        detail::check(detail::host().read(handle(), values.data(), count * sizeof(T)));
        return values;
    }

    template <class T> void upload(const T *values, size_t count) const {
        require_type<T>();
        detail::check(detail::host().upload(handle(), values, count * sizeof(T)));
    }

  private:
    // Both kinds have four bytes, so the host could not tell.
    template <class T> void require_type() const {
        static_assert(std::is_same_v<T, float> || std::is_same_v<T, int>, "a tensor holds floats or ints");
        int64_t dims[UZ_MAX_RANK];
        int rank, dtype;
        detail::check(detail::host().shape(handle(), dims, &rank, &dtype));
        require((dtype == UZ_INT32) == std::is_same_v<T, int>,
                dtype == UZ_INT32 ? "this tensor holds ints, not floats" : "this tensor holds floats, not ints");
    }

    std::shared_ptr<UzTensor> handle_;
};

// An argument of an op. It converts from what the op takes.
class Value {
  public:
    Value(std::nullptr_t) {}
    Value(bool flag) : kind_(UZ_BOOL), integer_(flag) {}
    template <class Whole, class = std::enable_if_t<std::is_integral_v<Whole>>>
    Value(Whole number) : kind_(UZ_INT), integer_(static_cast<int64_t>(number)) {
        require(std::is_signed_v<Whole> || integer_ >= 0, "a whole number must be below 2^63");
    }
    Value(double number) : kind_(UZ_REAL), real_(number) {}
    Value(const char *text) : kind_(UZ_TEXT), text_(text) {}
    Value(std::string text) : kind_(UZ_TEXT), text_(std::move(text)) {}
    Value(Tensor tensor) : kind_(UZ_TENSOR), tensors_{std::move(tensor)} {}
    Value(Shape shape) : kind_(UZ_INTS), ints_(std::move(shape)) {}
    Value(std::vector<Tensor> tensors) : kind_(UZ_LIST), tensors_(std::move(tensors)) {}
    Value(const char *name, Value value) : Value(std::move(value)) { name_ = name; }

    // It points into this object.
    UzValue view() const {
        items_.clear();
        for (const Tensor &tensor : tensors_)
            items_.push_back({nullptr, UZ_TENSOR, 0, 0, 0, {}, tensor.handle(), {}, {}});
        int count = static_cast<int>(ints_.size() + items_.size());
        UzTensor tensor = tensors_.empty() ? 0 : tensors_[0].handle();
        return {name_, kind_, count, integer_, real_, text_.c_str(), tensor, ints_.data(), items_.data()};
    }

  private:
    const char *name_ = nullptr;
    int kind_ = UZ_NIL;
    int64_t integer_ = 0;
    double real_ = 0;
    std::string text_;
    Shape ints_;
    std::vector<Tensor> tensors_;
    mutable std::vector<UzValue> items_;
};

// Arguments by name: `attention(q, k, v, named("window", 64))`. Those of `param` have short forms.
inline Value named(const char *name, Value value) { return Value(name, std::move(value)); }
inline Value Std(double deviation) { return named("std", deviation); }
inline Value Fill(double value) { return named("fill", value); }
inline Value Init(Tensor values) { return named("init", std::move(values)); }
inline Value Lr(double factor) { return named("lr", factor); }
inline Value Decay(bool decays) { return named("decay", decays); }

// Any tensor function, by its name.
inline std::vector<Tensor> op_results(const char *name, const std::vector<Value> &arguments, int most) {
    std::vector<UzValue> views;
    for (const Value &argument : arguments) views.push_back(argument.view());
    std::vector<UzTensor> handles(most);
    detail::check(detail::host().op(name, views.data(), static_cast<int>(views.size()), handles.data(), &most));
    std::vector<Tensor> results;
    for (int i = 0; i < most; i++) results.push_back(Tensor::adopt(handles[i]));
    return results;
}

template <class... Arguments> Tensor op(const char *name, const Arguments &...arguments) {
    return op_results(name, {Value(arguments)...}, 1).at(0);
}

// The functions of docs/ops.md, with the same arguments.
#define UZALEAT_OP(name)                                                                                               \
    template <class... Rest> Tensor name(const Tensor &x, const Rest &...rest) { return op(#name, x, rest...); }       \
    template <class... Rest> Tensor name(double a, const Tensor &b, const Rest &...rest) {                             \
        return op(#name, a, b, rest...);                                                                               \
    }
// `make docs` writes this list.
UZALEAT_OP(abs) UZALEAT_OP(add) UZALEAT_OP(argmax) UZALEAT_OP(attention) UZALEAT_OP(causal_conv) UZALEAT_OP(clamp)
UZALEAT_OP(cos) UZALEAT_OP(cross_entropy) UZALEAT_OP(cumsum) UZALEAT_OP(divide) UZALEAT_OP(dropout)
UZALEAT_OP(embedding) UZALEAT_OP(equal) UZALEAT_OP(exp) UZALEAT_OP(expert_matmul) UZALEAT_OP(floor)
UZALEAT_OP(floor_divide) UZALEAT_OP(gelu) UZALEAT_OP(gelu_exact) UZALEAT_OP(group_norm) UZALEAT_OP(layer_norm)
UZALEAT_OP(less) UZALEAT_OP(less_equal) UZALEAT_OP(linear_attention) UZALEAT_OP(log) UZALEAT_OP(log_softmax)
UZALEAT_OP(logsumexp) UZALEAT_OP(matmul) UZALEAT_OP(max) UZALEAT_OP(maximum) UZALEAT_OP(mean) UZALEAT_OP(min)
UZALEAT_OP(minimum) UZALEAT_OP(multiply) UZALEAT_OP(normal_cdf) UZALEAT_OP(not_equal) UZALEAT_OP(positions)
UZALEAT_OP(pow) UZALEAT_OP(rand_like) UZALEAT_OP(randn_like) UZALEAT_OP(relu) UZALEAT_OP(remainder) UZALEAT_OP(rms_norm)
UZALEAT_OP(rope) UZALEAT_OP(round) UZALEAT_OP(rsqrt) UZALEAT_OP(shift) UZALEAT_OP(sigmoid) UZALEAT_OP(sign)
UZALEAT_OP(silu) UZALEAT_OP(sin) UZALEAT_OP(softmax) UZALEAT_OP(softplus) UZALEAT_OP(sqrt) UZALEAT_OP(square)
UZALEAT_OP(stop_gradient) UZALEAT_OP(subtract) UZALEAT_OP(sum) UZALEAT_OP(tanh) UZALEAT_OP(to_int) UZALEAT_OP(transpose)
UZALEAT_OP(where) UZALEAT_OP(wkv7)
#undef UZALEAT_OP

template <class... Rest> Tensor param(const std::string &name, const Shape &shape, const Rest &...rest) {
    return op("param", name, shape, rest...);
}
template <class... Rest> Tensor concat(const std::vector<Tensor> &parts, const Rest &...rest) {
    return op("concat", parts, rest...);
}
inline std::vector<Tensor> split(const Tensor &x, int parts, int axis = -1) {
    return op_results("split", {x, parts, axis}, parts > 0 && parts <= 4096 ? parts : 1);
}
inline std::vector<Tensor> split(const Tensor &x, const Shape &lengths, int axis = -1) {
    return op_results("split", {x, lengths, axis}, static_cast<int>(lengths.size()));
}
// For `auto [q, k, v] = split<3>(x);`
template <int Parts> std::array<Tensor, Parts> split(const Tensor &x, int axis = -1) {
    std::array<Tensor, Parts> parts;
    std::copy_n(split(x, Parts, axis).begin(), Parts, parts.begin());
    return parts;
}
// For `auto [values, indices] = top_k(x, 2);`
inline std::pair<Tensor, Tensor> top_k(const Tensor &x, int k) {
    std::vector<Tensor> results = op_results("top_k", {x, k}, 2);
    return {results.at(0), results.at(1)};
}
inline Shape shape(const Tensor &x) { return x.shape(); }
inline Tensor reshape(const Tensor &x, const Shape &shape) { return op("reshape", x, shape); }
inline Tensor broadcast_to(const Tensor &x, const Shape &shape) { return op("broadcast_to", x, shape); }
inline Tensor full(const Shape &shape, double value) { return op("full", shape, value); }
inline Tensor zeros(const Shape &shape) { return op("zeros", shape); }
inline Tensor ones(const Shape &shape) { return op("ones", shape); }
inline Tensor arange(int count) { return op("arange", count); }
inline Tensor training_step() { return op("training_step"); }
inline Tensor is_training() { return op("is_training"); }
inline Tensor training_targets(int ahead = 0) { return op("training_targets", ahead); }
inline Tensor log_metric(const std::string &name, const Value &x) { return op("log_metric", name, x); }

// A whole number stays one, since a double would round the large factors of a hash.
template <class T> using IfWhole = std::enable_if_t<std::is_integral_v<T> && sizeof(T) == sizeof(int64_t), Tensor>;

#define UZALEAT_OPERATOR(sign, name, first, second)                                                                    \
    inline Tensor operator sign(const Tensor &a, const Tensor &b) { return op(name, first, second); }                  \
    template <class T> IfWhole<T> operator sign(const Tensor &a, T b) { return op(name, first, second); }              \
    template <class T> IfWhole<T> operator sign(T a, const Tensor &b) { return op(name, first, second); }              \
    inline Tensor operator sign(const Tensor &a, double b) { return op(name, first, second); }                         \
    inline Tensor operator sign(double a, const Tensor &b) { return op(name, first, second); }
UZALEAT_OPERATOR(+, "add", a, b) UZALEAT_OPERATOR(-, "subtract", a, b)
UZALEAT_OPERATOR(*, "multiply", a, b) UZALEAT_OPERATOR(/, "divide", a, b)
UZALEAT_OPERATOR(<, "less", a, b) UZALEAT_OPERATOR(<=, "less_equal", a, b)
UZALEAT_OPERATOR(>, "less", b, a) UZALEAT_OPERATOR(>=, "less_equal", b, a)
UZALEAT_OPERATOR(==, "equal", a, b) UZALEAT_OPERATOR(!=, "not_equal", a, b)
UZALEAT_OPERATOR(%, "remainder", a, b) UZALEAT_OPERATOR(^, "xor", a, b)
#undef UZALEAT_OPERATOR

inline Tensor operator-(const Tensor &x) { return x * -1; }
template <class T> Tensor &operator+=(Tensor &a, const T &b) { return a = a + b; }
template <class T> Tensor &operator-=(Tensor &a, const T &b) { return a = a - b; }
template <class T> Tensor &operator*=(Tensor &a, const T &b) { return a = a * b; }
template <class T> Tensor &operator/=(Tensor &a, const T &b) { return a = a / b; }
template <class T> Tensor &operator%=(Tensor &a, const T &b) { return a = a % b; }
template <class T> Tensor &operator^=(Tensor &a, const T &b) { return a = a ^ b; }

// ---- For a learning rule of the plugin's own ----

// Zeros that stay on the device, and that `upload` and `assign` change.
inline Tensor variable(const Shape &shape, int dtype = UZ_FLOAT32) {
    UzTensor handle;
    detail::check(detail::host().create(shape.data(), static_cast<int>(shape.size()), dtype, &handle));
    return Tensor::adopt(handle);
}

// A variable with these values: floats, or ints such as token ids.
template <class T> Tensor tensor(const T *values, int count) {
    Tensor result = variable({count}, std::is_same_v<T, int> ? UZ_INT32 : UZ_FLOAT32);
    result.upload(values, count);
    return result;
}

namespace detail {
inline std::vector<UzTensor> handles(const std::vector<Tensor> &tensors) {
    std::vector<UzTensor> result;
    for (const Tensor &tensor : tensors) result.push_back(tensor.handle());
    return result;
}

// A handle of its own for the host to take over.
inline UzTensor hand_over(const Tensor &tensor) {
    if (!tensor.handle()) return 0;
    UzValue argument = {nullptr, UZ_TENSOR, 0, 0, 0, {}, tensor.handle(), {}, {}};
    UzTensor result;
    int count = 1;
    check(host().op("tensor", &argument, 1, &result, &count));
    return result;
}

}  // namespace detail

inline std::vector<Tensor> grad(const Tensor &loss, const std::vector<Tensor> &tensors) {
    std::vector<UzTensor> made(tensors.size());
    detail::check(detail::host().gradients(loss.handle(), detail::handles(tensors).data(),
                                           static_cast<int>(made.size()), made.data()));
    std::vector<Tensor> results;
    for (UzTensor handle : made) results.push_back(Tensor::adopt(handle));
    return results;
}

// All at once: every value is computed from the variables as they were.
inline void assign(const std::vector<Tensor> &variables, const std::vector<Tensor> &values) {
    require(variables.size() == values.size(), "assign needs one value for each variable");
    detail::check(detail::host().assign(detail::handles(variables).data(), detail::handles(values).data(),
                                        static_cast<int>(values.size())));
}

// ---- Recurrences ----

using Tensors = std::vector<Tensor>;

// `step(states, inputs)` returns a pair: the new states, and its outputs.
template <class Step> Tensors scan(Step step, const Tensors &states, const Tensors &inputs) {
    struct Context {
        Step &step;
        size_t states, inputs;
        std::exception_ptr error;
    } context{step, states.size(), inputs.size(), nullptr};
    auto traced = [](void *pointer, const UzTensor *arguments, UzTensor *results, int room) noexcept {
        auto &context = *static_cast<Context *>(pointer);
        try {
            Tensors state, items;
            for (size_t i = 0; i < context.states + context.inputs; i++)
                (i < context.states ? state : items).push_back(Tensor::adopt(arguments[i]));
            auto [next, outputs] = std::pair<Tensors, Tensors>(context.step(state, items));
            require(next.size() == state.size(), "scan: the step must return as many states as it takes");
            next.insert(next.end(), outputs.begin(), outputs.end());
            require(next.size() <= static_cast<size_t>(room), "scan: the step has too many outputs");
            for (const Tensor &tensor : next) *results++ = detail::hand_over(tensor);
            return static_cast<int>(next.size());
        } catch (...) {
            context.error = std::current_exception();
            return -1;
        }
    };
    require(detail::host().size > offsetof(UzHost, scan), "scan needs a newer uzaLEAT");
    UzTensor made[64];
    int count = 64;
    int status = detail::host().scan(traced, &context, detail::handles(states).data(), static_cast<int>(states.size()),
                                     detail::handles(inputs).data(), static_cast<int>(inputs.size()), made, &count);
    if (context.error) std::rethrow_exception(context.error);
    detail::check(status);
    Tensors outputs;
    for (int i = 0; i < count; i++) outputs.push_back(Tensor::adopt(made[i]));
    return outputs;
}

// For one state, one input and one output: `step(state, input)` returns a pair of tensors.
template <class Step> Tensor scan(Step step, const Tensor &state, const Tensor &input) {
    auto on_lists = [&](const Tensors &states, const Tensors &inputs) {
        auto [next, output] = step(states[0], inputs[0]);
        return std::pair{Tensors{next}, Tensors{output}};
    };
    return scan(on_lists, Tensors{state}, Tensors{input})[0];
}

// ---- For shaders of the plugin's own ----

inline bool on_gpu() {
    int result = 0;
    const UzHost &host = detail::host();
    if (host.size > offsetof(UzHost, dispatch)) detail::check(host.on_gpu(&result));
    return result;
}

// Variable i is the storage buffer at binding i. `push` is a struct, laid out as the shader's push constants are.
template <size_t Words, class Push>
void dispatch(const uint32_t (&spirv)[Words], const std::vector<Tensor> &variables, const Push &push, uint32_t x,
              uint32_t y = 1, uint32_t z = 1) {
    require(on_gpu(), "a shader needs a Vulkan device; add --gpu or --device");
    const uint32_t groups[] = {x, y, z};
    detail::check(detail::host().dispatch(spirv, sizeof spirv, detail::handles(variables).data(),
                                          static_cast<int>(variables.size()), &push, sizeof push, groups));
}

// ---- Exports ----

// What a forward pass may return in place of the bare logits.
struct Result {
    Result(Tensor logits, Tensor extra_loss = {}) : logits(std::move(logits)), extra_loss(std::move(extra_loss)) {}
    Tensor logits, extra_loss;
};

// Runs the body of an exported function: `float model_train_step(...) { return guarded([&] { ... }); }`
template <class Body> auto guarded(Body body) noexcept -> decltype(body()) {
    auto &state = detail::state();
    try {
        return body();
    } catch (const std::exception &error) {
        state.error = error.what();
    } catch (...) {
        state.error = "an exception that is no std::exception";
    }
    state.failed = true;
    return decltype(body())();
}

namespace detail {

inline void set(const std::string &name, const std::string &value) {
    const std::map<std::string, int *> sizes = {
        {"hidden", &H}, {"layers", &L}, {"vocab", &V}, {"context", &ctx_len}, {"tt_rank", &tt_rank},
        {"proj_rank", &proj_rank}, {"num_experts", &num_experts}, {"window_size", &window_size},
        {"update_interval", &update_interval}};
    if (sizes.count(name)) *sizes.at(name) = parse<int>(name, value);
    else state().given[name] = value;
}

inline const char *describe() {
    state().description = json(std::map<std::string, std::string>{{"settings", json(state().settings)},
                                                                  {"defaults", json(state().defaults)}});
    return state().description.c_str();
}

}  // namespace detail
}  // namespace uz

// For a plugin that writes the five functions itself: errors, settings, defaults, the host table and model_cleanup.
#define UZALEAT_PLUGIN()                                                                                               \
    int model_abi_version() { return UZALEAT_ABI_VERSION; }                                                            \
    void model_attach(const UzHost *host) { uz::detail::state().host = host; }                                         \
    void model_cleanup() { uz::detail::state().host = nullptr; }                                                       \
    void model_set(const char *name, const char *value) { uz::guarded([&] { uz::detail::set(name, value); }); }        \
    const char *model_describe() { return uz::guarded(uz::detail::describe); }                                         \
    const char *model_last_error() {                                                                                   \
        return std::exchange(uz::detail::state().failed, false) ? uz::detail::state().error.c_str() : nullptr;         \
    }

// For a plugin that is a forward pass: a function from a Tensor to a Tensor or a Result.
#define UZALEAT_FORWARD(function)                                                                                      \
    UZALEAT_PLUGIN()                                                                                                   \
    UzTensor model_forward(UzTensor tokens, UzTensor *extra_loss) {                                                    \
        return uz::guarded([&] {                                                                                       \
            uz::Result result = function(uz::Tensor::adopt(tokens));                                                   \
            *extra_loss = uz::detail::hand_over(result.extra_loss);                                                    \
            return uz::detail::hand_over(result.logits);                                                               \
        });                                                                                                            \
    }

#endif
