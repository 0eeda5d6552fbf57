"""Which profile an installed SGLang follows: that of its release, with the values that the probes find."""

from dataclasses import replace

from packaging.version import Version

from kvconform.adapters.sglang.caches import TREE
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import takes
from kvconform.adapters.sglang.probes import PROBES, fitting_values
from kvconform.adapters.sglang.tiers.probes import without_compiling
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.contract.profiles import ASCEND, RELEASES, VALUES, options_of, with_options

KNOWN = [Version(name.removeprefix("sglang-")) for name in RELEASES]


def check_age(version: Version) -> None:
    """A checkout with no tags calls itself 0.0.0, which says nothing of its age."""
    if _is_numbered(version) and version.release < KNOWN[0].release:
        raise BackendUnavailableError(
            f"SGLang {version} is older than {KNOWN[0]}, the first release that the adapter knows. Merge a later "
            "release, or wrap its classes in a backend of your own, as docs/porting.md shows"
        )


def nearest_profile(version: Version) -> str:
    """Of two that are as near, the older."""
    return f"sglang-{min(KNOWN, key=lambda release: abs(_ordinal(release) - _ordinal(version)))}"


def with_found_options(sglang: Installation, stock: Backend) -> Backend:
    """Gives `stock`, which has SGLang's own classes only, the profile that they follow, and says what was chosen."""
    found: dict[str, str] = {}
    warnings, release = [], nearest_profile(sglang.version)
    if sglang.has(TREE):  # These two options are about the form of a call, so no outcome tells their values apart.
        evict = getattr(sglang.find(TREE), "evict_for_alloc", None)
        found["evict_rule"] = "demand" if evict and takes(evict, "demand") else "shortfall"
        found["checkpoint_rule"] = "checkpoint" if hasattr(sglang.find(TREE), "checkpoint") else "two_calls"
    own = options_of(release)
    for option in PROBES:
        with without_compiling(sglang):
            values = fitting_values(option, replace(stock, profile=with_options(release, found)))
        if values == []:
            warnings.append(f"SGLang follows no known value of {option}, so its cases are held to {own[option]}")
        elif values:
            found[option] = own[option] if own[option] in values else values[0]
    version = str(sglang.version)
    if not _is_numbered(sglang.version):
        release = max(RELEASES, key=lambda name: len(found.items() & RELEASES[name].items()))
        version = release.removeprefix("sglang-")
    if Version(sglang.version.base_version) not in KNOWN or sglang.version.is_prerelease:
        warnings.append(f"SGLang {sglang.version} is unknown to the adapter. The nearest profile is {release}")
    warnings += [
        f"SGLang's {option} is {value}, where {release} has {RELEASES[release][option]}"
        for option, value in found.items()
        if value != RELEASES[release][option]
    ]
    taken = {option: RELEASES[release][option] for option in VALUES if option not in found}
    notes = [
        f"options {how}: {', '.join(f'{option}={value}' for option, value in options.items())}"
        for how, options in (("found by a probe", found), (f"taken from {release}", taken))
        if options
    ]
    return replace(
        stock,
        profile=with_options(release, found),
        sglang_release=version,
        warnings=[*warnings, *stock.warnings],
        notes=[*notes, *stock.notes],
    )


def with_allocator(profile: str, paged_allocator: object) -> str:
    """Ascend's allocator, and any class derived from it, merges its free lists by a rule of its own."""
    release, *changes = profile.split(",")
    release = release.removesuffix("-ascend")
    if "NPUPagedTokenToKVPoolAllocator" in [each.__name__ for each in getattr(paged_allocator, "__mro__", ())]:
        return with_options(",".join([f"{release}-ascend", *changes]), ASCEND)
    return ",".join([release, *changes])


def _is_numbered(version: Version) -> bool:
    return version.release[:2] >= (0, 1)


def _ordinal(version: Version) -> int:
    return (version.major * 1000 + version.minor) * 1000 + version.micro
