"""A classifier as transformers' classes for sequence classification have it."""

import re
from functools import partial

import numpy as np

from uzaleat.engine.classifier import BIAS, DENSE, DENSE_BIAS, GAIN, OUT, Classifier
from uzaleat.errors import UzaleatError
from uzaleat.interop.exporting import Export
from uzaleat.interop.family import ClassifierHead, InstalledFamily
from uzaleat.interop.options import Keys, Values
from uzaleat.interop.tensors import Tensor


def head_of(installed: InstalledFamily, classifier: Classifier) -> ClassifierHead:
    if not (head := installed.family.classifier) or head.form != classifier.form:
        raise UzaleatError(
            f"transformers has no class for sequence classification that can hold this {installed.model_type} and "
            "its head, so it cannot be exported; `uzaleat classify` runs it, and docs/classifying.md lists the "
            "families that can"
        )
    return head


def classifier_config(installed: InstalledFamily, classifier: Classifier) -> Keys:
    ending = "Text" * installed.model_type.endswith("_text") + "ForSequenceClassification"
    return {
        "architectures": [re.sub(r"For[A-Z]\w+|LMHeadModel", ending, installed.family.architecture)],
        "problem_type": "single_label_classification",
        "id2label": dict(enumerate(classifier.labels)),
        "label2id": {label: number for number, label in enumerate(classifier.labels)},
        **head_of(installed, classifier).config,
    }


def classifier_tensors(export: Export, head: ClassifierHead, values: Values) -> list[Tensor]:
    names = {f"{head.out}.weight": OUT}
    if head.form != "linear":
        names |= {f"{head.out}.bias": BIAS, f"{head.dense}.weight": DENSE}
        names |= {f"{head.norm}.weight": GAIN} if head.norm else {f"{head.dense}.bias": DENSE_BIAS}
    arrays = {theirs: export.pretrained.read(ours).T for theirs, ours in names.items()}
    if head.norm and values.get("norm_bias"):  # which ours goes without
        arrays[f"{head.norm}.bias"] = np.zeros(values["hidden"], np.float32)
    return [Tensor(name, array.shape, partial(iter, [array])) for name, array in arrays.items()]


def with_padding(export: Export, roles: dict[str, int]) -> dict[str, int]:
    """A decoder's class reads the last token that is no padding. So it needs a pad token, which ends no text."""
    tokenizer = export.pretrained.tokenizer
    usual = [roles[role] for role in ("pad_token", "eos_token", "bos_token", "unk_token") if role in roles]
    found = next((i for i in (*usual, *tokenizer.control_ids) if i not in tokenizer.prompt_edges[1]), None)
    if found is None:
        export.monitor.warning("the tokenizer has no token to pad with, so give transformers one text at a time")
        return {role: i for role, i in roles.items() if role != "pad_token"}
    return roles | {"pad_token": found}
