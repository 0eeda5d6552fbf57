"""Cases that run only on a backend that declares their subject, where others would be refitted to what it has."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from random import Random

from kvconform.contract import Backend
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.scenario import Case, Plan


def only_with(cases: Iterable[Case], *needs: str | int, suffix: str = "") -> Iterator[Case]:
    """Gives these cases, for backends that declare each of these dtypes and padding slots."""
    return (replace(case, id=case.id + suffix, fit=partial(_fit, case, needs)) for case in cases)


def _fit(case: Case, needs: tuple[str | int, ...], random: Random, target: Backend) -> Plan:
    for need in needs:
        if isinstance(need, str) and need not in target.dtypes:
            raise UnsupportedError(f"backend {target.name} does not support dtype {need}")
        if isinstance(need, int) and need not in target.padding_slots:
            raise UnsupportedError(f"backend {target.name} does not take slot {need} as padding")
    return case.fit(random, target) if case.fit else Plan([case.build(random)])
