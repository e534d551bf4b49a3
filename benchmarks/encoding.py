"""ModernBERT-base's hidden states for a batch of texts of mixed lengths, beside transformers in fp32."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import uzaleat
from benchmarks.measuring import Figures, in_turns, parser_for, print_heading, print_method, print_row
from benchmarks.published import ENGLISH, FORMS, REPOSITORIES, model_file

NAME = "ModernBERT-base"
LENGTHS = np.geomspace(16, 256, 16).round().astype(int)  # as in real batches, most are short


def speed(encode: Callable[[], object]) -> Figures:
    began = time.perf_counter()
    encode()
    return {"tokens_per_s": LENGTHS.sum() / (time.perf_counter() - began)}


@torch.inference_mode()
def in_batches(model: transformers.PreTrainedModel, batches: list[list[list[int]]]) -> None:
    for texts in batches:
        ids = pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=model.config.pad_token_id)
        model(input_ids=ids, attention_mask=ids != model.config.pad_token_id)


def main() -> None:
    options = parser_for(__doc__).parse_args()
    torch.set_num_threads(options.threads)
    models = {form: uzaleat.load(model_file(NAME, form), threads=options.threads) for form in FORMS}
    peer = transformers.AutoModel.from_pretrained(REPOSITORIES[NAME], dtype=torch.float32)
    texts = [part.tolist() for part in np.split(np.array(models["fp32"].encode(ENGLISH)), LENGTHS.cumsum())[:-1]]
    sides = {
        "transformers, as one padded batch": partial(in_batches, peer, [texts]),
        "transformers, a text at a time": partial(in_batches, peer, [[text] for text in texts]),
        **{f"uzaLEAT, {form}": partial(model.hidden_states, texts) for form, model in models.items()},
    }
    in_batches(peer, [texts[:2]])
    for model in models.values():
        model.hidden_states(texts)

    speeds = [
        side["tokens_per_s"] for side in in_turns([partial(speed, run) for run in sides.values()], options.rounds)
    ]
    print_method(options, "torch", "transformers")
    print_heading(NAME, "Tokens/s", "Ratio to the padded batch")
    for title, tokens_per_s in zip(sides, speeds, strict=True):
        print_row([title, f"{tokens_per_s:,.0f}", f"{tokens_per_s / speeds[0]:.2f}"])


if __name__ == "__main__":
    main()
