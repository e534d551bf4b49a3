"""Lays what --adapter names over a model, as a LoRA of our own. The model's weights are not merged or copied."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import field, structs

from uzaleat.config import HUB_PREFIX
from uzaleat.engine.lora import MAX_TOKENS, Adapter, token_side
from uzaleat.engine.quantization import LazyWeight, StoredWeight, Values, rows_of
from uzaleat.errors import OptionError, UzaleatError
from uzaleat.graph.intervals import rounding_allowed
from uzaleat.graph.quantization import Rows, RowsOf, StoredMatrix
from uzaleat.graph.tensor import Array
from uzaleat.interop.adapters.base import HUB_NAME, check_base
from uzaleat.interop.adapters.gguf_lora import read_gguf_lora
from uzaleat.interop.adapters.modules import (
    SYSTEM,
    AdapterFile,
    Changes,
    LowRank,
    Module,
    Modules,
    TokenRows,
    damaged,
    for_another_base,
)
from uzaleat.interop.adapters.peft_reading import read_peft
from uzaleat.interop.exporting import family_of
from uzaleat.interop.family import working_families
from uzaleat.interop.gguf.container import is_gguf
from uzaleat.interop.hf.model_config import ADAPTER_FILES
from uzaleat.interop.hf.repository import Folder
from uzaleat.interop.pretrained import LEARNED, declared_by
from uzaleat.modelfile import Checkpoint
from uzaleat.modelfile.filling import with_mean_rows
from uzaleat.modelfile.header import Header
from uzaleat.modelfile.weights import FileWeights, Read
from uzaleat.monitor import Monitor
from uzaleat.options import TrainOptions
from uzaleat.system.cache import file_hash
from uzaleat.tokenizer import Tokenizer

ROWS_TOGETHER = 1024
FLOAT_ROUNDING, BLOCK_ROUNDING = 2**-6, 0.4  # how far each can move a row, over its norm. One set anew is 1 away
SAMPLED_TOKENS = 64
MAX_PADDING = 1024  # rows after the last token


def _local(name: str) -> Path:
    """One of PEFT's files stands for its folder."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111, for it never raises
    return path.parent if path.name in ADAPTER_FILES else path


def digest_of(name: str) -> str | None:
    """Of a local adapter's weights."""
    path = _local(name)
    found = next(filter(os.path.isfile, [path, *(path / one for one in ADAPTER_FILES[1:])]), None)
    return (file_hash(found) or "")[:32] if found else None


def _open(name: str, modules: Modules, monitor: Monitor) -> AdapterFile:
    if name and os.path.isdir(path := _local(name)):  # noqa: PTH112, for it never raises
        return read_peft(Folder(path), modules, monitor)
    if os.path.isfile(path := _local(name)):  # noqa: PTH113, likewise
        if is_gguf(path) or path.suffix == ".gguf":
            return read_gguf_lora(path, name, modules)
        advice = "; a whole model goes in --model or --from" * (path.suffix == ".uleat")
        raise UzaleatError(f"{name} is no GGUF adapter, nor a folder with PEFT's {ADAPTER_FILES[0]}{advice}")
    on_hub = name.removeprefix(HUB_PREFIX)
    if not HUB_NAME.fullmatch(on_hub) or name.endswith(".gguf") or os.path.lexists(name.partition("/")[0]):
        raise UzaleatError(f"the adapter {name} does not exist; name its folder or file, or OWNER/NAME on the hub")

    from uzaleat.interop.hf.hub import Hub

    hub = Hub(f"{on_hub}/{ADAPTER_FILES[0]}", monitor)
    hub.title, hub.single = on_hub, None
    return read_peft(hub, modules, monitor)


class Adapted(NamedTuple):
    header: Header
    overlay: dict[str, Values]  # the factors, and those of the model's weights that are not as they were


class OverlaidHeader(Header):
    """That of a model file with an adapter over it. It is never saved."""

    overlay: dict[str, Any] = field(default_factory=dict)

    def weights_in(self, file: Checkpoint) -> FileWeights:
        return replace(super().weights_in(file), overlay=self.overlay)


def overlaid(header: Header, file: Checkpoint, name: str, monitor: Monitor) -> OverlaidHeader:
    if header.adapter:
        raise UzaleatError(
            f"{file.path} has a LoRA of its own; leave out --adapter, or first merge its own with `uzaleat import`"
        )
    changed, overlay = adapted(header, header.weights_in(file).lazily, name, monitor)
    changed.identity += f"+{digest_of(name) or name}"  # so that its export replaces no other's
    return OverlaidHeader(**structs.asdict(changed), overlay=overlay)


def adapted(header: Header, read: Read, name: str, monitor: Monitor) -> Adapted:
    """`read` gives the weights of the model, which has no LoRA yet."""
    with rounding_allowed():
        try:
            installed, declared = family_of(header, working_families(), "")
        except UzaleatError as error:
            raise UzaleatError(
                f"--adapter needs a model of a published family, and {header.source.name} is none"
            ) from error
        modules = Modules(installed, declared, asdict(header.sizes))
        found = _open(name, modules, monitor)
        base = header.as_base
        check_base(found, name, modules, read, base.name, monitor)
        tokenizer = _tokenizer(found, header, name, monitor)
        overlay = _Overlay(found.changes, modules, header, tokenizer.vocab_size, read, name)
    adapter = replace(overlay.adapter, origin=digest_of(str(found.path)))
    try:
        adapter.check(overlay.sizes.vocab)
        TrainOptions(system=found.metadata.get(SYSTEM))
    except (ValueError, OptionError) as error:
        raise UzaleatError(f"{name} is beyond uzaLEAT's limits: {error}") from error
    is_new_chat = tokenizer.chat_template != header.tokenizer.chat_template
    stored = {weight: x.held for weight, x in overlay.values.items() if isinstance(x, StoredWeight)}
    head = [weight.name for weight in overlay.modules.declared.head]
    changed = structs.replace(
        header,
        sizes=overlay.sizes,
        settings=header.settings | ({"tied": False} if modules.tie and not overlay.modules.tie else {}),
        tokenizer=tokenizer,
        knows_turns=header.knows_turns or found.metadata.get(LEARNED, "dialogues" * is_new_chat) == "dialogues",
        system=found.metadata.get(SYSTEM, header.system),
        has_head=header.has_head or (overlay.has_head and set(head) <= set(adapter.whole)),
        quantized={weight: one for weight, one in header.quantized.items() if weight not in overlay.values} | stored,
        adapter=adapter,
        base=base,
    )
    if header.parameters:
        added = (x.shape for weight, x in overlay.values.items())
        gone = (declared.shapes[weight] for weight in overlay.values if weight in declared.shapes)
        changed.parameters = header.parameters + int(sum(map(np.prod, added)) - sum(map(np.prod, gone)))
    return Adapted(changed, overlay.values)


def _tokenizer(found: AdapterFile, header: Header, title: str, monitor: Monitor) -> Tokenizer:
    """The adapter's, only as far as that differs: trainers save the base's beside an adapter."""
    own, rows = header.tokenizer, max(header.sizes.vocab, found.changes.rows)
    theirs = found.tokenizer(rows) if found.tokenizer else own
    if not found.tokenizer and rows > header.sizes.vocab:
        monitor.note(
            f"{title} has rows for {rows:,} tokens, and this model {header.sizes.vocab:,}. If those are new tokens, "
            "and no padding, save its tokenizer in its folder."
        )
    shared = min(own.vocab_size, theirs.vocab_size)
    sample = range(0, shared, shared // SAMPLED_TOKENS + 1)
    if 2 * sum(own.spell([i]) != theirs.spell([i]) for i in sample) > len(sample):
        raise for_another_base(title, "its tokenizer has other tokens")
    if any(i >= own.vocab_size or own.spell([i]) != theirs.spell([i]) for i in theirs.added_ids):
        monitor.note(f"It takes the tokenizer of {title}, which has tokens of its own.")
        stops = dict.fromkeys([*theirs.stop_ids, *(i for i in own.stop_ids if i < theirs.vocab_size)])
        own = Tokenizer.from_dict(theirs.to_dict() | {"stop_ids": [*stops]})
    if (template := found.template or theirs.chat_template) not in ("", own.chat_template):
        monitor.note(f"It takes the chat template of {title}.")
        return own.with_template(template, {})
    return own


def _is_same(first: Any, second: Any) -> bool:
    """Of two changes, either of which may be None."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return all(map(np.array_equal, first, second))
    return first is second or (first is not None and second is not None and np.array_equal(first, second))


class _Overlay:
    """The model may first need more tokens, or a head of its own where the adapter treats that apart.

    `count` is that of the tokens, with the adapter's own.
    """

    def __init__(self, changes: Changes, modules: Modules, header: Header, count: int, read: Read, title: str) -> None:
        self._changes, self._read, self._title, self._before = changes, read, title, modules
        self._header = header
        self.values: dict[str, Values] = {}
        if not (changes.low_rank or changes.tokens or changes.whole):
            raise UzaleatError(f"{title} holds no LoRA: it has no factors, or none that its config calls for")
        self.has_head = any(name in changes.whole for name in (modules.family.tie or ())[1:])
        vocab = max([header.sizes.vocab, count, *(max(one.ids) + 1 for one in changes.tokens.values())])
        self._check_shapes(min(count, header.sizes.vocab), vocab)
        self.sizes, self.modules = replace(header.sizes, vocab=vocab), modules
        is_untied = self._unties(header.has_head)
        if is_untied or self.sizes != header.sizes:
            declared = declared_by(
                modules.installed.source(), self.sizes, header.settings | ({"tied": False} if is_untied else {})
            )
            self.modules = Modules(modules.installed, declared, asdict(self.sizes))
            self._reshape()
        for name in [*changes.frozen]:
            self._take_frozen(self.modules[name], changes.frozen.pop(name))
        self._check_new_rows(header.sizes.vocab)
        tokens = sorted({i for one in changes.tokens.values() for i in one.ids})
        if len(tokens) > MAX_TOKENS:
            for name in [*changes.tokens]:
                self._make_whole(self.modules[name], self._table(self.modules[name]))
            tokens = []
        for name in changes.whole.keys() & (changes.low_rank.keys() | changes.tokens.keys()):
            raise UzaleatError(f"{title} has {name} both in full and as a change, which uzaLEAT does not implement")
        whole = [part for name, x in changes.whole.items() for part in self._add_whole(self.modules[name], x)]
        matrices = {
            part: (len(one.down), one.scale)
            for name, one in changes.low_rank.items()
            for part in self._add_factors(self.modules[name], one)
        }
        alpha = None if changes.alpha == changes.rank else float(changes.alpha)
        self.adapter = Adapter(changes.rank, tokens, whole, alpha, changes.dropout, matrices=matrices)
        for module in self.modules.values() if tokens else ():
            if module.name not in changes.whole.keys() | changes.low_rank.keys():
                self._add_rows(module, tokens)

    def _check_shapes(self, fewest: int, vocab: int) -> None:
        """Copies of one model differ in the rows after its last token, so tables and factors are given `vocab` rows."""
        changes, own = self._changes, self._header.sizes.vocab

        def check(module: Module, shape: tuple[int, ...]) -> None:
            if not module.takes_lora:
                raise UzaleatError(f"{self._title} has a LoRA of {module.name}, and uzaLEAT adapts only matrices")
            rows = range(fewest, vocab + MAX_PADDING) if module.is_of_tokens else module.shape[:1]
            if shape[1:] != module.shape[1:] or shape[0] not in rows:
                reason = f"its {module.name} is {[*shape]}, and this one's {[*module.shape]}"
                raise for_another_base(self._title, reason)

        for name, change in changes.low_rank.items():
            check(module := self._before[name], change.shape)
            if module.is_of_tokens:
                up = np.pad(change.up, [(0, max(vocab - len(change.up), 0)), (0, 0)])
                changes.low_rank[name] = change._replace(up=up[:vocab])
        for name, (ids, rows) in changes.tokens.items():
            if len(ids) != len(rows) or len(set(ids)) < len(ids) or not self._before[name].is_of_tokens:
                raise damaged(self._title, f"the rows of {name} are not those of its trainable_token_indices")
            check(self._before[name], (own, rows.shape[1]))
        if vocab > own + MAX_PADDING and not (changes.whole or changes.frozen):
            raise for_another_base(self._title, f"it needs {vocab:,} tokens, and this one has {own:,}")
        for tables in changes.whole, changes.frozen:
            for name, table in [*tables.items()]:
                if (module := self._before[name]).is_of_tokens:
                    check(module, table.shape)
                    if len(table) < vocab > own:
                        raise for_another_base(self._title, f"its {name} has no row for token {vocab - 1:,}")
                    if len(table) < own:
                        table = np.vstack([table, self._rows(module)[len(table) : own]])
                    tables[name] = table[:vocab]

    def _unties(self, has_head: bool) -> bool:
        """If the head stays tied, all that is for it is dropped as a repeat. Frozen copies are tied in any case."""
        if not (tie := self._before.tie):
            return False
        (embedding, head), changes = tie, self._changes
        kinds: list[dict[str, Any]] = [changes.low_rank, changes.tokens, changes.whole]
        is_untied = (has_head or self.has_head) and not all(_is_same(x.get(embedding), x.get(head)) for x in kinds)
        if (copy := changes.frozen.get(embedding, changes.frozen.get(head))) is not None:
            changes.frozen |= dict.fromkeys(tie, copy)
        for one in [] if is_untied else [*kinds, changes.frozen]:
            one.pop(head, None)
        return is_untied

    def _reshape(self) -> None:
        """Gives the weights whose shapes or names are new."""
        for name, module in self.modules.items():
            old = self._before[name]
            if (old.parts, old.part_shape) == (module.parts, module.part_shape) or name in self._changes.whole:
                continue
            if not module.is_of_tokens:
                raise for_another_base(self._title, f"it has more tokens than this one, and no {name} for them")
            for source, part in zip(old.parts, module.parts, strict=True):
                matrix = with_mean_rows(rows_of(self._own(source, old.part_shape), old.is_flipped), self.sizes.vocab)
                self.values[part] = (
                    StoredWeight(matrix, module.is_flipped)
                    if isinstance(matrix, StoredMatrix)
                    else LazyWeight(matrix, module.is_flipped)
                )

    def _own(self, name: str, shape: tuple[int, ...]) -> Values:
        if (values := self._read(name)) is None or values.shape != shape:
            raise UzaleatError(f"the model has no weight {name!r} of shape {[*shape]}; its file may be damaged")
        return values

    def _rows(self, module: Module) -> Rows:
        """Of an embedding or a head, as the adapter finds it."""
        parts = [
            rows_of(self.values[name] if name in self.values else self._own(name, module.part_shape), module.is_flipped)
            for name in module.parts
        ]
        return RowsOf(module.shape, lambda some: np.hstack([part[some] for part in parts]))

    def _table(self, module: Module) -> Array:
        return self._rows(module)[:]

    def _take_frozen(self, module: Module, copy: Array) -> None:
        """PEFT saves the base's embeddings if it adapts them, or they have grown. Only rows that differ are kept."""
        changes, rows, had = self._changes, self._rows(module), self._header.sizes.vocab
        if module.name in changes.whole:
            return
        is_other, own = np.arange(len(copy)) >= had, self._header.quantized.get(self._before[module.name].parts[0])
        rounding = BLOCK_ROUNDING if own and not own.layout.format.is_float else FLOAT_ROUNDING
        for start in range(0, had, ROWS_TOGETHER):
            some = slice(start, min(start + ROWS_TOGETHER, had))
            distances, norms = (np.linalg.norm(x, axis=1) for x in (rows[some] - copy[some], copy[some]))
            is_other[some] = distances > rounding * np.maximum(norms, np.median(norms))
        if 2 * is_other[:had].sum() > had:
            raise for_another_base(self._title, f"its copy of {module.name} is not this one's")
        if not (ids := np.flatnonzero(is_other).tolist()):
            return
        if module.name in changes.low_rank:
            self._make_whole(module, copy.copy())
        else:
            trained = dict(zip(*changes.tokens.get(module.name, ((), ())), strict=True))
            merged = dict(zip(ids, copy[ids], strict=True)) | trained
            changes.tokens[module.name] = TokenRows([*merged], np.array([*merged.values()]))

    def _make_whole(self, module: Module, table: Array) -> None:
        """For changes that a LoRA of ours cannot hold apart."""
        if rows := self._changes.tokens.pop(module.name, None):
            table[rows.ids] = rows.rows
        if change := self._changes.low_rank.pop(module.name, None):
            table += change.up @ (change.down * np.float32(change.scale))
        self._changes.whole[module.name] = table

    def _check_new_rows(self, had: int) -> None:
        changes, new = self._changes, set(range(had, self.sizes.vocab))
        for name, module in self.modules.items():
            given = changes.tokens[name].ids if name in changes.tokens else ()
            if module.is_of_tokens and name not in changes.whole and (lacking := new.difference(given)):
                raise for_another_base(
                    self._title, f"this one has {had:,} tokens, and its {name} has no row for token {min(lacking):,}"
                )
            if name in changes.tokens and name in changes.low_rank:
                self._make_whole(module, self._table(module))

    def _add_whole(self, module: Module, tensor: Array) -> list[str]:
        if tensor.shape != (shape := module.stored.whole_shape(module.part_shape)):
            raise for_another_base(self._title, f"its {module.name} is {[*tensor.shape]}, and this one's {[*shape]}")
        self.values |= module.split(tensor)
        return module.parts

    def _add_factors(self, module: Module, change: LowRank) -> list[str]:
        for name, down in zip(module.parts, np.split(change.down, len(module.parts), 1), strict=True):
            left, right = (down.T, change.up.T) if module.is_flipped else (change.up, down)
            self.values |= {f"{name}:left": left, f"{name}:right": right}
        return module.parts

    def _add_rows(self, module: Module, tokens: list[int]) -> None:
        """Ours are changes to the base's rows, and every matrix of tokens has them, if only as zeros."""
        if not (side := token_side(module.part_shape, module.uses, self.sizes.vocab)):
            return
        change = np.zeros((len(tokens), module.part_shape[side == "right"] * len(module.parts)), np.float32)
        if given := self._changes.tokens.get(module.name):
            rows = self._rows(module)
            for token, row in zip(*given, strict=True):
                change[tokens.index(token)] = row - rows[token : token + 1][0]
        for name, part in zip(module.parts, np.split(change, len(module.parts), 1), strict=True):
            self.values[f"{name}:{side}"] = part if side == "right" else part.T
