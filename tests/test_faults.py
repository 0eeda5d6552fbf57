"""The faulty backends and their command. CI runs all of `kvconform faults`, so these try only a few."""

import json
import re
from dataclasses import replace

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.catalog import COMPONENTS, RULES, all_cases
from kvconform.faults import FAULTS, kinds
from kvconform.faults.fault import against, kind, skipped


def test_every_rule_has_a_fault_that_must_break_it():
    assert {fault.rule for fault in FAULTS.values()} - {None} == RULES.keys()


def test_every_kind_has_a_fault_and_every_fault_loads_by_name():
    assert len({fault.stands_in_for or fault.name for fault in kinds.FAULTS}) == 38
    for name, fault in FAULTS.items():
        assert fault.component in COMPONENTS
        assert load_backend(f"kvconform.faults:{re.sub('[-.]', '_', name)}", "cpu").name == name


def test_a_caught_fault_has_its_rule_level_and_shrunk_length(kvconform):
    code, output = kvconform("faults", "--json", "partial-page-unmap", "allocator.one-owner")
    report = json.loads(output)
    assert (code, report["format"], report["faults"], report["caught"]) == (0, "kvconform-faults/1", 2, 2)
    assert [(row["rule"], row["level"], row["steps"], row["alone"]) for row in report["rows"]] == [
        ("allocator.mapping", "smoke", 2, False),
        ("allocator.one-owner", "smoke", 1, True),
    ]


@pytest.mark.parametrize(
    "fault",
    [
        kind("planted", "allocator.token", "Nothing changes.", alloc=lambda call: call()),
        against("allocator.merge", "allocator.token", "It breaks another rule.", free=skipped),
        replace(kind("planted", "allocator.token", "Its base fails too."), base="kvconform.faults:allocator_free"),
    ],
    ids=lambda fault: fault.text,
)
def test_a_survivor_fails_the_command(kvconform, monkeypatch, fault):
    stories = [case for case in all_cases() if case.id.startswith("allocator.token/story/")]
    monkeypatch.setattr("kvconform.commands.faults.all_cases", lambda: stories)
    monkeypatch.setitem(FAULTS, "planted", replace(fault, name="planted"))
    code, output = kvconform("faults", "planted")
    assert code == 1
    assert re.search(rf"planted +SURVIVED: {fault.text}\n\n0 of 1 faults caught", output)


def test_a_kind_that_needs_hardware_is_not_listed_as_caught(kvconform):
    _, output = kvconform("faults", "--json", "reload-overtaken-by-old-write-stand-in")
    report = json.loads(output)
    assert report["need_hardware"] == ["reload-overtaken-by-old-write"]
    assert not {*report["need_hardware"]} & {row["fault"] for row in report["rows"]}


def test_an_unknown_fault_is_bad_input(kvconform):
    code, output = kvconform("faults", "no-such-fault")
    assert code == 2
    assert output.startswith("kvconform: unknown fault 'no-such-fault'; there are launch-before-capacity-check, ")
