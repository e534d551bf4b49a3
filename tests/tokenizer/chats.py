from uzaleat.tokenizer import Dialogue


def prompt_ids(tokenizer, *messages):
    return tokenizer.chat_prompt(Dialogue(messages)).ids


def learned(tokenizer, *messages):
    """The ids of a dialogue that is one sequence, and which are scored."""
    (layout,) = tokenizer.lay_out([Dialogue(messages)])
    assert layout.refusal is None
    return tokenizer.encode_spans(*layout.sequences)
