"""Failures that a port is known to have."""

import datetime
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from kvconform.conformance.catalog import RULES
from kvconform.contract import rules
from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import read_text

MAX_WAIVERS = 10_000


class Waiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    reason: str
    case: str | None = None
    """A case id, or a pattern with `*`."""
    rule: str | None = None
    shows: tuple[str, ...] = ()
    """Texts that must all be in the failure's message as whole words, such as a call's name or an error."""
    link: str | None = None
    expires: datetime.date | None = None
    """The last day on which it holds."""

    def __post_init__(self) -> None:
        if not self.case and not self.rule:
            raise ValueError("a waiver needs a `case`, a `rule`, or both")
        if not self.reason.strip():
            raise ValueError("a waiver needs a `reason`")

    def __str__(self) -> str:
        return "the waiver of " + " in ".join(filter(None, [self.rule, self.case]))

    def covers(self, case: str) -> bool:
        return fnmatchcase(case, self.case or "*")

    def waives(self, case: str, broken_rule: str | None, message: str) -> bool:
        """A crash or a hang is covered only by a waiver that names its rule."""
        has_rule = self.rule == broken_rule or (self.rule is None and broken_rule not in rules.OF_THE_PROCESS)
        fits = has_rule and all(_has_words(message, text) for text in self.shows)
        return fits and self.covers(case) and not self.has_expired()

    def has_expired(self) -> bool:
        return self.expires is not None and self.expires < datetime.date.today()

    def problem(self, every_case: list[str]) -> str | None:
        """One that shows before any case has run."""
        if self.has_expired():
            return f"{self} expired on {self.expires}"
        if self.rule not in (None, *RULES):
            return f"{self} matches nothing: there is no such rule"
        return None if any(map(self.covers, every_case)) else f"{self} matches nothing: there is no such case"


def _has_words(message: str, text: str) -> bool:
    """`free` is not in `free_swa`, nor `page_size=1` in `page_size=16`. But `_scale` is in `k_scale`."""
    before, after = r"(?<!\w)" * text[:1].isalnum(), r"(?!\w)" * text[-1:].isalnum()
    return re.search(before + re.escape(text) + after, message) is not None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["kvconform-waivers/1"] = "kvconform-waivers/1"
    waiver: list[Waiver] = []


def read_waivers(path: Path) -> list[Waiver]:
    try:
        waivers = msgspec.toml.decode(read_text(path), type=_File).waiver
    except msgspec.DecodeError as error:
        raise BadInputError(str(error)) from error
    except RecursionError as error:
        raise BadInputError("the TOML is nested too deeply") from error
    if len(waivers) > MAX_WAIVERS:
        raise BadInputError(f"past the limit of {MAX_WAIVERS} waivers")
    return waivers
