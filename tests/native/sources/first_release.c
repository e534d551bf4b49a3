/* A forward pass that was built against the first header, which lies beside it. Never change either: every later host
   must load this. */
#include "first_release.h"

static const UzHost *host;
static int64_t hidden, vocab;

int model_abi_version(void) { return UZALEAT_ABI_VERSION; }
void model_attach(const UzHost *table) { host = table; }
const char *model_describe(void) { return "{\"defaults\": {\"lr\": 0.02}}"; }

void model_init(int hidden_size, int num_layers, int vocab_size, int context_size, int tt_rank, int num_experts,
                int window_size, int update_interval) {
    hidden = hidden_size, vocab = vocab_size;
}

static UzTensor call(const char *name, const UzValue *arguments, int count) {
    UzTensor result = 0;
    int room = 1;
    host->op(name, arguments, count, &result, &room);
    return result;
}

static UzValue weight(const char *name, int64_t rows, int64_t columns) {
    int64_t shape[] = {rows, columns};
    UzValue arguments[] = {
        {.kind = UZ_TEXT, .text = name},
        {.kind = UZ_INTS, .ints = shape, .count = 2},
        {.name = "std", .kind = UZ_REAL, .real = 0.1},
    };
    return (UzValue){.kind = UZ_TENSOR, .tensor = call("param", arguments, 3)};
}

UzTensor model_forward(UzTensor tokens, UzTensor *extra_loss) {
    UzValue ids = {.kind = UZ_TENSOR, .tensor = tokens};
    UzValue x = {.kind = UZ_TENSOR, .tensor = call("embedding", (UzValue[]){weight("embed", vocab, hidden), ids}, 2)};
    int64_t shape[UZ_MAX_RANK];
    int rank, dtype;
    if (host->shape(x.tensor, shape, &rank, &dtype) != UZ_OK || shape[0] != UZ_TOKENS) return 0;
    UzTensor logits = call("matmul", (UzValue[]){x, weight("head", shape[1], vocab)}, 2);
    host->release(x.tensor);
    return logits;
}
