"""A conformance run has one profile. These are the runs of the others."""

from contextlib import suppress
from dataclasses import replace

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract.profiles import DEFAULT_PROFILE, PROFILES, VALUES, options_of, with_options, with_profile
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.runner import run
from kvconform.reference.backend import REFERENCE

OTHERS = [f"sglang-{name}" for name in ("0.5.0rc1", "0.5.14-ascend", "0.5.21", "0.5.22", "1.0.1")]


def test_the_profiles_that_run_here_have_every_value():
    seen = {item for name in (DEFAULT_PROFILE, *OTHERS) for item in PROFILES[name].items()}
    assert seen == {(option, value) for option, values in VALUES.items() for value in values}


@pytest.mark.parametrize("profile", OTHERS)
def test_a_case_that_leaves_an_option_open_passes_under_another_profile(profile):
    candidate, covered = replace(load_backend("torch", "cpu"), profile=profile), set()
    for case in all_cases():
        if case.level == "deep" or case.id.split("/")[1] in ("search", "options", "large"):
            continue
        config = case.scenario(0).config
        if with_profile(config, profile) != with_profile(config, DEFAULT_PROFILE):
            with suppress(UnsupportedError):
                scenario = plan(case, 0, replace(REFERENCE, profile=profile)).scenarios[0]
                assert run(scenario, REFERENCE, candidate).failure is None, case.id
                covered.add(config.component)
    assert covered >= {"allocator.swa", "lifecycle"}


def test_a_profile_may_name_other_values():
    name = with_options("sglang-0.5.23", {"split_rule": "newest", "hit_rule": "once"})
    assert name == "sglang-0.5.23,split_rule=newest"
    assert options_of(name) == PROFILES["sglang-0.5.23"] | {"split_rule": "newest"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sglang-0.5.13", "unknown profile"),
        ("sglang-1.0.1,splt_rule=newest", "unknown option 'splt_rule'"),
        ("sglang-1.0.1,split_rule", "split_rule must be one of newest, in_place"),
    ],
)
def test_a_wrong_profile_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        options_of(name)
