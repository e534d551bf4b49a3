"""The options of `eval`, and of `generate` on a whole file."""

from dataclasses import dataclass

from uzaleat.errors import OptionError
from uzaleat.options import DataOptions, Options, _whole, flag


@dataclass(frozen=True, kw_only=True)
class SlotOptions(Options):
    slots: int | None = _whole(most=256)


@dataclass(frozen=True, kw_only=True)
class AnswerFileOptions(DataOptions, SlotOptions):
    resume: bool = False


@dataclass(frozen=True, kw_only=True)
class EvalOptions(DataOptions, SlotOptions):
    answers: bool = False
    limit: int | None = _whole()
    max_tokens: int | None = _whole(most=2**24)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.answers and (given := [name for name in ("limit", "max_tokens", "slots") if getattr(self, name)]):
            raise OptionError(f"{flag(given[0])} is for the answers that a model writes; add --answers")
