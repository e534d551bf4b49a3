"""Exports a model: finds its family, and has the format written aside and then put in place."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop import gguf_file, hf_folder
from uzaleat.interop.family import InstalledFamily, working_families
from uzaleat.interop.pretrained import Declared, Pretrained, declared_by
from uzaleat.monitor import Monitor
from uzaleat.options import check_quantize


def export(model: Pretrained, format: str, out: Path, quantize: str | None, monitor: Monitor) -> None:
    if format not in ("hf", "gguf"):
        raise OptionError(f"--format must be hf or gguf, not {format!r}")
    check_quantize(quantize)
    if quantize and format == "hf":
        raise OptionError("a Hugging Face folder is written in fp32; leave out --quantize, or use --format gguf")
    installed, declared = _family_of(model, format)
    values = asdict(model.sizes) | declared.settings
    model = replace(model, read=_reporting(model.read, len(declared.shapes), monitor))
    if format == "hf":
        with _draft(out, hf_folder.is_replaceable) as draft:
            hf_folder.write(draft, model, installed, values, declared.shapes)
    else:
        with _draft(out, gguf_file.is_replaceable) as draft:
            gguf_file.write(draft, model, installed.family.arch, values, declared.shapes, bool(quantize), monitor)
    if model.tokenizer.chat_template and not model.knows_turns and model.tokenizer.mask_id is None:
        advice = "; give llama.cpp the flag -no-cnv" * (format == "gguf")
        monitor.note(f"The model learned from plain text, so have it continue a prompt, and not chat{advice}.")


def _family_of(model: Pretrained, format: str) -> tuple[InstalledFamily, Declared]:
    """A name proves nothing: the model must be the family's very text, or come from its pack and have its weights."""
    families = [one for one in working_families() if one.family.write_config]
    if format == "gguf":
        families = [one for one in families if gguf_file.can_write(one.family)]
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
        f"{what} cannot be exported to {'GGUF' if format == 'gguf' else 'a Hugging Face folder'}; these can: "
        + ", ".join(f"--arch {arch}" for arch in archs)
    )


def _reporting(read: Callable[[str], Array], count: int, monitor: Monitor) -> Callable[[str], Array]:
    done: set[str] = set()

    def reporting(name: str) -> Array:
        monitor.preparing("Exporting", len(done) / count)
        done.add(name)
        return np.asarray(read(name), np.float32)

    return reporting


@contextmanager
def _draft(out: Path, is_replaceable: Callable[[Path], bool]) -> Iterator[Path]:
    """A path to write a file or folder at. If all goes well, that then takes the place of `out`."""
    target = Path(os.path.realpath(out))  # through a link, so that the link stays one

    def check() -> None:
        if target.exists() and not is_replaceable(target):
            raise UzaleatError(f"{out} exists, and is not an earlier export in this format; name another --out")

    new_folders: list[Path] = []
    try:
        check()
        if target == Path.cwd():
            raise UzaleatError(f"--out cannot be the working folder; name a new one, such as {out / 'exported'}")
        new_folders = [folder for folder in target.parents if not folder.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as aside:
            yield (draft := Path(aside, "draft"))
            for path in draft.iterdir() if draft.is_dir() else [draft]:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            check()
            _swap(draft, target, Path(aside, "earlier"))
    except OSError as error:
        raise UzaleatError(f"cannot write {out}: {error.strerror or error}") from error
    finally:
        for folder in new_folders:
            with suppress(OSError):  # it holds the export
                folder.rmdir()


def _swap(draft: Path, target: Path, earlier: Path) -> None:
    """A folder cannot be renamed over another."""
    try:
        if target.is_dir():
            target.rename(earlier)
        draft.replace(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
