"""Which tokens an export names as its start, end, padding and mask."""

from typing import Any

from uzaleat.interop.pretrained import Pretrained


def token_roles(model: Pretrained, backend: Any) -> dict[str, int]:
    """By names such as bos_token. An imported model keeps its own, since its template may write them."""
    tokenizer = model.tokenizer
    if tokenizer.imported:
        roles = {role: backend.token_to_id(token) for role, token in tokenizer.special_tokens.items()}
    elif tokenizer.bare:
        roles = {}
    else:
        end = tokenizer.stop_ids[-1] if model.knows_turns and tokenizer.stop_ids else tokenizer.end_id
        roles = {"bos_token": tokenizer.start_id, "eos_token": end, "pad_token": tokenizer.end_id}
    return {role: i for role, i in (roles | {"mask_token": tokenizer.mask_id}).items() if i is not None}


def end_ids(model: Pretrained, backend: Any) -> list[int]:
    """All that stop the model, with eos_token first."""
    first = token_roles(model, backend).get("eos_token")
    return sorted(model.tokenizer.stop_ids, key=lambda i: i != first)
