"""A model's sampling defaults, from and to generation_config.json, whose keys are our options' names, and to GGUF."""

from collections.abc import Mapping
from typing import Any

from uzaleat.errors import OptionError
from uzaleat.interop.hf.repository import Repository
from uzaleat.monitor import Monitor
from uzaleat.options import CUTS, MODEL_SAMPLING, SamplingOptions

FILE = "generation_config.json"
GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}

Sampling = dict[str, int | float]


def read_sampling(repository: Repository, monitor: Monitor) -> Sampling:
    if repository.single:  # a config beside it may be any model's
        return {}
    values = repository.config(FILE).values
    sampling = usable_sampling(values, repository.title_of(FILE), monitor)
    return sampling | ({"temperature": 0.0} if values.get("do_sample") is False else {})


def usable_sampling(values: Mapping[str, Any], title: str, monitor: Monitor) -> Sampling:
    """What cannot be used is left out with a warning, since the model runs without it."""
    sampling = Sampling()
    for name in MODEL_SAMPLING:
        try:
            sampling |= SamplingOptions.of({name: values.get(name)}).given()
        except OptionError as error:
            monitor.warning(f"the {name} in {title} is left out: {error!s:.200}")
    return sampling


def generation_config_of(sampling: Mapping[str, int | float]) -> dict[str, Any]:
    """transformers samples only if it is told to, and will not save a config that has cuts and does not sample."""
    drawing = {name: value for name, value in sampling.items() if name in ("temperature", *CUTS)}
    others = {name: value for name, value in sampling.items() if name not in drawing}
    if drawing.get("temperature") == 0:
        return {"do_sample": False, **others}
    return {"do_sample": True, **sampling} if drawing else others


def gguf_keys_of(sampling: Mapping[str, int | float]) -> Sampling:
    """llama.cpp reads top_k as an int32, and the others as float32."""
    return {
        f"general.sampling.{key}": int(sampling[name]) if name == "top_k" else float(sampling[name])
        for name, key in GGUF_KEYS.items()
        if name in sampling
    }
