"""`--template` and `--template-set`: another chat template, and values for its variables."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uzaleat.errors import OptionError, UzaleatError
from uzaleat.monitor import Monitor
from uzaleat.options import FilePath, TemplateOptions
from uzaleat.tokenizer.tokenizer import Tokenizer

MAX_FILE_BYTES = 1 << 26  # a tokenizer_config.json lists the added tokens too
OURS = "chatml"
GIVEN = "messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"  # to every template
_WORDS = (
    {"none": None, "null": None}
    | dict.fromkeys(["true", "yes", "on"], True)
    | dict.fromkeys(["false", "no", "off"], False)
)


def with_template_options(tokenizer: Tokenizer, options: TemplateOptions, monitor: Monitor) -> Tokenizer:
    """With `--template chatml` it may gain tokens."""
    if options.template is None and not options.template_set:
        return tokenizer
    if tokenizer.bare or tokenizer.mask_id is not None:
        kind = "a model of the C++ uzaLEAT" if tokenizer.bare else "an encoder"
        raise UzaleatError(f"{kind} has no turns, and so no chat template; leave out --template and --template-set")
    if options.template == OURS and not Path(OURS).is_file():
        tokenizer = tokenizer.with_chatml()
    elif options.template is not None:
        try:
            tokenizer = tokenizer.with_template(_read(options.template), {})
        except UzaleatError as error:
            raise UzaleatError(f"cannot use --template {options.template}. {error}") from error
        if not (tokenizer.reply_end or set(tokenizer.turn_closing()).intersection(tokenizer.stop_ids)):
            monitor.warning(
                f"{options.template} ends an answer with no control token of this model, which will not learn to stop; "
                "have it write {{ eos_token }} there"
            )
    if not (variables := dict(_variable(pair, tokenizer.chat_template) for pair in options.template_set)):
        return tokenizer
    return tokenizer.with_template(tokenizer.chat_template, tokenizer.template_variables | variables)


def _read(path: FilePath) -> str:
    """A Jinja file, or the `chat_template` of a JSON file such as tokenizer_config.json."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise UzaleatError(f"It is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        text = Path(path).read_text("utf-8-sig")
        template = json.loads(text)["chat_template"] + "" if Path(path).suffix.lower() == ".json" else text
    except OSError as error:
        raise UzaleatError(f"{error.strerror}; name a Jinja file, or {OURS}.") from error
    except UnicodeError as error:
        raise UzaleatError("It is not UTF-8 text; save it as that.") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UzaleatError("It is not JSON with a text under the key chat_template.") from error
    if not template.strip():
        raise UzaleatError("It is empty.")
    return template


def _variable(pair: str, template: str) -> tuple[str, Any]:
    """A value is a word such as true or off, or JSON, and else text."""
    name, _, text = map(str.strip, pair.partition("="))
    if name in GIVEN:
        raise OptionError(f"--template-set cannot give {name}, which comes with each dialogue")
    if not re.search(rf"\b{name}\b", template):
        raise OptionError(f"--template-set gives {name}, which the chat template does not use; leave it out")
    if name.startswith("enable_") and not isinstance(_WORDS.get(text.lower()), bool):  # templates test `is false`
        raise OptionError(f"--template-set {name} must be true or false, not {text!r:.60}")
    try:
        return name, _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return name, text


def with_values(template: str, variables: Mapping[str, Any], as_defaults: bool) -> str:
    """A template that sets those variables itself, for an export. Defaults yield to what a caller passes."""
    kept = "{0} if {0} is defined else " * as_defaults
    return (
        "".join(f"{{% set {name} = {kept.format(name)}{value!r} %}}\n" for name, value in variables.items()) + template
    )
