"""A conformance run has one profile. These are the runs of all the others."""

from dataclasses import replace

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract.profiles import DEFAULT_PROFILE, PROFILES, with_profile
from kvconform.engine.runner import run
from kvconform.reference.backend import REFERENCE


def test_a_case_that_leaves_an_option_open_passes_with_each_value():
    candidate, covered = load_backend("torch", "cpu"), set()
    for case in (each for each in all_cases() if each.level != "deep"):
        scenario = case.scenario(0)
        configs = {with_profile(scenario.config, profile) for profile in PROFILES}
        for config in configs - {with_profile(scenario.config, DEFAULT_PROFILE)}:
            assert run(replace(scenario, config=config), REFERENCE, candidate).failure is None, (case.id, config)
            covered.add(config.component)
    assert covered >= {"allocator.swa", "cache.tiered", "compressor.prefill_plan", "lifecycle"}
