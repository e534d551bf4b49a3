// Counts pairs of tokens, with no header of ours, and logs each call.
// Each macro, and each value of BIGRAM_MISTAKE, makes it wrong in one way.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif

struct Metrics {
    uint64_t step;
    float loss, ppl;
    uint64_t fl_updates, gpu_calls, cpu_fallbacks;
    char custom_info[256];
};

static int vocab;
static std::vector<float> counts;
static const std::string TOKENIZER = "2\nt h\nth e\n";

static void note(const std::string &line) {
    if (const char *path = getenv("BIGRAM_LOG")) std::ofstream(path, std::ios::app) << line << '\n';
}

static bool makes(const char *mistake) {
    const char *chosen = getenv("BIGRAM_MISTAKE");
    return chosen && !strcmp(chosen, mistake);
}

static std::string listed(const int *ids, int count) {
    std::string text;
    for (int i = 0; i < count; i++) text += " " + std::to_string(ids[i]);
    return text;
}

#ifdef OLD_VULKAN
struct VulkanContext {
    void dispatch();
};
void use_the_gpu(VulkanContext &context) { context.dispatch(); }
#endif

static int bottomless(volatile int depth) { return bottomless(depth + 1) + depth; }

extern "C" {

void model_init(int hidden, int layers, int size, int context, int tt_rank, int experts, int window, int interval) {
    int sizes[] = {hidden, layers, size, context, tt_rank, experts, window, interval};
    note("init" + listed(sizes, 8));
    counts.assign((vocab = size) * size, 0.01f);
#ifdef _OPENMP
    note("threads " + std::to_string(omp_get_max_threads()));
#endif
}

float model_train_step(const int *input, const int *target, int length, float rate, Metrics *metrics) {
    note("step " + std::to_string(rate) + " |" + listed(input, length) + " |" + listed(target, length));
    printf("a plugin's own chatter\n");
    if (++metrics->step > 20) {
        if (makes("SEGFAULT")) *(volatile int *)nullptr = 1;
        if (makes("OVERFLOW_STACK")) bottomless(0);
        if (makes("THROWS")) throw std::runtime_error("out of cheese");
        if (makes("EXITS")) exit(0);
        if (makes("NAN_LOSS")) return NAN;
    }
    float loss = 0;
    for (int i = 0; i < length; i++) {
        float *row = &counts[input[i] * vocab], total = 0;
        for (int next = 0; next < vocab; next++) total += row[next];
        loss -= std::log(row[target[i]] / total);
        row[target[i]] += 0.0002f;
    }
    metrics->fl_updates = 7;
    metrics->gpu_calls += 2;
    memset(metrics->custom_info, 'x', sizeof metrics->custom_info);  // no terminator
    memcpy(metrics->custom_info, "counting", 8);
    return loss / length;
}

#ifndef INCOMPLETE
int model_generate(const int *prompt, int length, int *output, int max_tokens, float temperature, float top_p) {
    note("generate " + std::to_string(max_tokens) + " " + std::to_string(temperature) + " " + std::to_string(top_p) +
         " |" + listed(prompt, length));
    if (makes("TOO_MANY")) max_tokens += 3;
    for (int i = 0, last = prompt[length - 1]; i < max_tokens; i++) {
        auto row = counts.begin() + last * vocab;
        output[i] = last = std::max_element(row, row + vocab) - row;
    }
    if (makes("BAD_ID")) output[0] = vocab;
    return max_tokens;
}

void model_save(const char *path) {
    note("save");
    std::ofstream(path, std::ios::binary).write((const char *)counts.data(), counts.size() * sizeof(float));
}
#endif

void model_load(const char *path) {
    note("load");
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    vocab = std::lround(std::sqrt(file.tellg() / sizeof(float)));
    counts.resize(vocab * vocab);
    if (!makes("FORGETS")) file.seekg(0).read((char *)counts.data(), counts.size() * sizeof(float));
}

void model_cleanup() { note("cleanup"); }

#ifdef HOLDOUT
void model_load_holdout(const char *path) {
    std::string line;
    std::getline(std::ifstream(path) >> std::ws, line);
    note("holdout " + line);
}
#endif

#ifdef OWN_TOKENIZER
size_t model_get_tokenizer_size() { return TOKENIZER.size(); }
void model_get_tokenizer_data(char *buffer, size_t size) { memcpy(buffer, TOKENIZER.data(), size); }
#endif

#ifdef NEWER_ABI
int model_abi_version() { return 99; }
void model_set(const char *, const char *) { abort(); }
#endif
}
