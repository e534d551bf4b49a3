"""Exports a model: finds its family, and has the format written aside and then put in place."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.family import InstalledFamily, working_families
from uzaleat.interop.gguf import can_write, write_gguf
from uzaleat.interop.hf.folder import write_folder
from uzaleat.interop.outputs import Format, writing_output
from uzaleat.interop.pretrained import Declared, Pretrained, declared_by
from uzaleat.monitor import Monitor
from uzaleat.options import check_quantize

FORMATS = {"hf": Format("hf", "a Hugging Face folder", is_folder=True), "gguf": Format("gguf", "a GGUF file")}


def export(model: Pretrained, format: str, out: Path, quantize: str | None, monitor: Monitor) -> None:
    if format not in FORMATS:
        raise OptionError(f"--format must be hf or gguf, not {format!r}")
    check_quantize(quantize)
    if quantize and format == "hf":
        raise OptionError("a Hugging Face folder is written in fp32; leave out --quantize, or use --format gguf")
    installed, declared = _family_of(model, format)
    values = asdict(model.sizes) | declared.settings
    model = replace(model, read=_reporting(model.read, len(declared.shapes), monitor))
    with writing_output(out, FORMATS[format], [model.identity]) as draft:
        if format == "hf":
            write_folder(draft, model, installed, values, declared.shapes)
        else:
            write_gguf(draft, model, installed.family.arch, values, declared.shapes, bool(quantize), monitor)
    if model.tokenizer.chat_template and not model.knows_turns and model.tokenizer.mask_id is None:
        advice = "; give llama.cpp the flag -no-cnv" * (format == "gguf")
        monitor.note(f"The model learned from plain text, so have it continue a prompt, and not chat{advice}.")


def _family_of(model: Pretrained, format: str) -> tuple[InstalledFamily, Declared]:
    """A name proves nothing: the model must be the family's very text, or come from its pack and have its weights."""
    families = [one for one in working_families() if one.family.write_config]
    if format == "gguf":
        families = [one for one in families if can_write(one.family)]
    ours = model.source
    for installed in families:
        try:
            source = installed.source()
        except UzaleatError:
            continue
        if ours.gutr and (ours.gutr, ours.imports) == (source.gutr, source.imports):
            return installed, declared_by(source, model.sizes, model.settings)
        if (ours.pack, ours.name) == (source.pack, source.name):
            declared = declared_by(source, model.sizes, model.settings)
            if ours.gutr and declared_by(ours, model.sizes, model.settings).shapes != declared.shapes:
                raise UzaleatError(f"this {ours.name} has other weights than the installed one, and cannot be exported")
            return installed, declared
    archs = sorted({one.family.arch for one in families})
    stem = Path(ours.name).stem
    what = f"this {stem}, which is not the built-in model of that name," if stem in archs else ours.name
    raise UzaleatError(
        f"{what} cannot be exported to {FORMATS[format].title}; these can: "
        + ", ".join(f"--arch {arch}" for arch in archs)
    )


def _reporting(read: Callable[[str], Array], count: int, monitor: Monitor) -> Callable[[str], Array]:
    done: set[str] = set()

    def reporting(name: str) -> Array:
        monitor.preparing("Exporting", len(done) / count)
        done.add(name)
        return np.asarray(read(name), np.float32)

    return reporting
