"""Refuses options that describe another model than the one in the file."""

import os
import shlex
from pathlib import Path

from uzaleat.config import file_name, flags_of
from uzaleat.errors import UzaleatError
from uzaleat.importing import is_origin
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.header import Header
from uzaleat.options import FilePath, LoadOptions, Setting, TrainOptions, flag
from uzaleat.plugins.plugin import check_settings
from uzaleat.plugins.source import PluginSource
from uzaleat.tokenizer import Tokenizer
from uzaleat.training.plan.lora import contradictions


def _plain(value: Setting) -> float | str:
    """A setting as it compares, whether it was typed or header."""
    text = str(value).strip().lower()
    try:
        return float({"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}.get(text, text))
    except ValueError:
        return str(value)


def _was_asked_for(header: Header, vocab: int) -> bool:
    """Whether the first run had this --vocab, which its data was too small to fill."""
    return vocab > header.sizes.vocab and any(run.config.sizes.get("vocab") == vocab for run in header.runs[:1])


def _is_its_tokenizer(header: Header, path: FilePath) -> bool:
    given = Tokenizer.from_file(path)
    given = given if header.tokenizer.mask_id is None else given.with_mask()
    return bool(header.tokenizer.to_dict()["tokenizer"] == given.to_dict()["tokenizer"])


def _is_underway(header: Header, start: FilePath) -> bool:
    """Whether its last run is unfinished, and went on from the file `start`."""
    named = header.unfinished and header.unfinished.config.continue_from == file_name(str(start))
    return bool(named) and header.is_or_was(Header.read(Checkpoint(Path(start))))


def _began_with(header: Header, adapter: str) -> bool:
    """By its content, if it is here."""
    from uzaleat.interop.adapters.applying import digest_of

    if digest := digest_of(adapter):
        return digest == (header.adapter and header.adapter.origin)
    return any(run.config.adapter in (adapter, file_name(adapter)) for run in header.runs)


def naming_advice(source: PluginSource) -> str:
    """For what `--from` does only beside a model's code, which may be the base's own."""
    return f"add {shlex.join(flags_of(dict([source.option])))} to start from the weights that fit"


def check_agrees(header: Header, options: LoadOptions, path: Path, named_by: str = "--model") -> None:
    training = isinstance(options, TrainOptions) and path == options.start_path

    def refuse(asked: str, held: str, is_edit: bool = False, can_change: bool = False) -> UzaleatError:
        advice = f"leave that out, or name another {named_by}"
        advice = "to train another model, name a new --model" if training else advice
        if isinstance(options, TrainOptions) and not training:
            advice = "leave that out" + f", or {naming_advice(header.source)}" * can_change
        advice += f", and give --from {path} to keep the weights that still fit" * (training and is_edit)
        return UzaleatError(f"{asked}, but {path} {held}; {advice}")

    if isinstance(options, TrainOptions) and training:
        if options.from_ is not None and not is_origin(options.from_, header, path):
            namesake = "another model of that name" if header.origin == file_name(str(options.from_)) else header.origin
            raise refuse(f"--from is {options.from_}", f"exists already, and began as {namesake or 'a new model'}")
        if (start := options.continue_from) is not None and Path(start) != path and not _is_underway(header, start):
            raise refuse(f"--continue-from is {start}", "exists already, and holds no unfinished run from that file")
        if options.adapter is not None and not _began_with(header, os.fspath(options.adapter)):
            raise refuse(f"--adapter is {options.adapter}", "exists already, and did not begin with that")
        if options.from_ and not options.freezing_flag and header.additions.freezes:
            held = f"has a LoRA of rank {header.adapter.rank}" if header.adapter else "has only its state tuned"
            raise refuse("--from alone trains every weight", held)
    if isinstance(options, TrainOptions) and header.adapter:
        for given_flag, has in contradictions(header.adapter, options):
            raise (
                refuse(given_flag, has)
                if training
                else UzaleatError(f"{given_flag}, but {options.adapter} {has}; leave that out")
            )
    source = header.source
    if options.arch and options.arch not in (source.name, f"{source.pack}:{source.name}"):
        raise refuse(f"--arch is {options.arch}", f"holds a {source.name}")
    if training and options.arch and source.gutr and source.pack not in (None, "uzaleat"):
        # Under the same version, other text is its author's edit. After an upgrade, the stored text goes on.
        installed = PluginSource.chosen_by(options)
        if installed.version == source.version and (installed.gutr, installed.imports) != (source.gutr, source.imports):
            raise refuse(f"--arch is {options.arch}", f"was made from another text of {source.filename}", is_edit=True)
    if options.plugin is not None or options.model_so is not None:
        given = PluginSource.chosen_by(options)
        named = " is ".join(flags_of(dict([given.option])))
        if given.language != source.language:
            raise refuse(named, f"holds a {source.name}, which is a {source.language} plugin")
        if (given.gutr or "").splitlines() != (source.gutr or "").splitlines():
            raise refuse(named, f"was made from another text ({source.filename})", is_edit=True)
        for key, text in source.imports.items():
            # An installed model's stored text is what runs, as with --arch, so an upgrade contradicts nothing.
            if ":" not in key and given.imports.get(key, "").splitlines() != text.splitlines():
                raise refuse(named, f"was made from another text of its import {key}", is_edit=True)
    for name, size in vars(header.sizes).items():
        asked = getattr(options, name)
        is_shorter = name == "context" and header.origin and asked and asked < size
        if asked not in (None, size) and not is_shorter and not (name == "vocab" and _was_asked_for(header, asked)):
            more = ", or more by `import --context`" * (
                name == "context" and bool(header.settings.get("rope_divisors"))
            )
            raise refuse(f"{flag(name)} is {asked}", f"has {size}{more}", can_change=name != "vocab")
    check_settings(source.name, options.settings, header.settings)
    for name, value in options.settings.items():
        if _plain(value) != _plain(header.settings[name]):
            raise refuse(f"--set gives {name}={value}", f"has {name}={header.settings[name]}", can_change=True)
    given_tokenizer = options.tokenizer is not None and Path(options.tokenizer).exists()
    if options.tokenizer and given_tokenizer and not _is_its_tokenizer(header, options.tokenizer):
        raise UzaleatError(
            f"{options.tokenizer} is not the tokenizer of {path}; leave out --tokenizer, or name a new --model"
        )
