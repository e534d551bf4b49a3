"""What a plugin goes without, for each extension that it lacks."""

from uzaleat.plugins.hooks import Hooks

_TRAINING = {
    "model_train_batch": "it gets one sequence at a time, and learns prompts as well as answers",
    "model_score": "there is no validation loss, and no eval",
    "model_seed": "--seed fixes only the order of the data",
}
_OTHERS = {
    "model_logits": "replies do not stream, and only --temperature, --top-p and --stop steer them",
    "model_describe": "it gets the defaults of the C++ uzaLEAT, and has no settings",
    "model_set": "--set is refused",
    "model_forward": "the host cannot supply its gradients, its optimiser or its decoding",
}


def missing_extensions(hooks: Hooks, in_training: bool = False) -> dict[str, str]:
    costs = _TRAINING if in_training else _TRAINING | _OTHERS
    if "model_forward" in hooks and not in_training:
        costs = costs | {"model_describe": "the host chooses its sizes and rate, and it has no settings"}
    return {hook: cost for hook, cost in costs.items() if hook not in hooks}
