"""The head that a model needs for labelled texts, and what it keeps of one that it had."""

import numpy as np

from uzaleat.data import Documents
from uzaleat.data.labels import in_order, listed
from uzaleat.data.store import LABELLED
from uzaleat.engine.classifier import BIAS, OUT, Classifier, HeadForm, is_of_classifier
from uzaleat.engine.quantization import Values
from uzaleat.modelfile.weights import Read
from uzaleat.monitor import Monitor
from uzaleat.plugins.runtime import Runtime

# On the rate, for the head's last layer. A decoder's hidden states are far longer than an encoder's.
ENCODER_LR_FACTOR, DECODER_LR_FACTOR = 50, 20
RATES = {"full": 1, "lora": 10, "state": 3000}  # about the default of each way of tuning, as a multiple of the first


def classifier_for(
    documents: Documents, runtime: Runtime, monitor: Monitor, old: Classifier | None = None, tuning: str | None = None
) -> Classifier | None:
    """None unless the documents are labelled texts. `tuning` is a key of RATES, or None from nothing.

    An `old` head that has some of their labels is kept, with all its own.
    """
    if documents.grouped != LABELLED:
        if old:
            monitor.warning("this run is on no labelled texts, so the model stops being a classifier")
        return None
    if not runtime.plugin.is_forward_pass or runtime.plugin.working_hooks:
        runtime.require_engine("a classifier")  # which refuses it
    labels = set(documents.store.labels)
    if old:  # a label in another case is the one that it has
        known = {label.casefold(): label for label in old.labels}
        labels = {label if label in old.labels else known.get(label.casefold(), label) for label in labels}
    if old and labels.isdisjoint(old.labels):
        monitor.note("The data has none of its labels, so it gets a new head.")
    elif old:
        changes = {"It gains the labels {}.": labels - {*old.labels}}
        changes["It keeps the labels {}, which this data lacks, and will come to forget them."] = {*old.labels} - labels
        for text in (text.format(listed(in_order(some))) for text, some in changes.items() if some):
            monitor.note(text)
        labels.update(old.labels)
    factor = (ENCODER_LR_FACTOR if runtime.plugin.masked else DECODER_LR_FACTOR) / RATES[tuning] if tuning else 1.0
    eps = runtime.plugin.settings.get("norm_eps")
    eps = float(eps) if isinstance(eps, int | float) and 0 <= eps <= 1 else Classifier.norm_eps
    return Classifier(in_order(labels), _form_for(runtime), factor, eps)


def _form_for(runtime: Runtime) -> HeadForm:
    """That which transformers has for its family, so that it can be exported."""
    if not runtime.plugin.masked:
        return "linear"
    from uzaleat.interop.family import working_families

    heads = (one.family.classifier for one in working_families() if one.family.arch == runtime.source.name)
    return next((head.form for head in heads if head), "tanh")


def with_head_of(read: Read, old: Classifier | None, new: Classifier | None) -> Read:
    """Gives the weights of the `new` head: the old one's, by label, or else none, so that they start afresh."""
    is_kept = old and new and old.form == new.form and set(old.labels) <= set(new.labels)

    def moved(name: str) -> Values | None:
        if not is_of_classifier(name):
            return read(name)
        if not (old and new and is_kept) or (values := read(name)) is None:
            return None
        if name not in (OUT, BIAS) or values.shape[-1] != len(old.labels):  # a damaged file is refused as it is loaded
            return values
        places = {label: place for place, label in enumerate(new.labels)}
        grown = np.zeros((*values.shape[:-1], len(places)), np.float32)
        grown[..., [places[label] for label in old.labels]] = np.asarray(values)
        return grown

    return moved
