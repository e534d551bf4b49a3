"""OLMo 2."""

from uzaleat.interop.families import llama

FAMILY = llama.variation(
    "olmo2",
    architecture="Olmo2ForCausalLM",
    classifier=llama.FAMILY.classifier,
    gguf="olmo2",
    defaults={"vocab_size": 50304, "rms_norm_eps": 1e-5},
    options=[*llama.OPTIONS, llama.NO_GGUF_BIAS, llama.WHOLE_HEADS, llama.GGUF_UNTIED],
    weights=[*llama.WEIGHTS, *llama.POST_NORMS],
)
