"""Which profile an installed SGLang follows."""

from packaging.version import Version

from kvconform.contract.profiles import DEFAULT_PROFILE, PROFILES

TESTED = (Version("0.5.19"), Version("1.0.1"))
"""The releases that the adapter has been run with."""

_ASCEND = "-ascend"


def nearest_profile(version: Version) -> str:
    """Of two that are as near, the older."""
    known = sorted(Version(name.removeprefix("sglang-")) for name in PROFILES if not name.endswith(_ASCEND))
    return f"sglang-{min(known, key=lambda release: abs(_ordinal(release) - _ordinal(version)))}"


def profile_of(version: Version, paged_allocator: object) -> str:
    """Ascend's allocator, and any class derived from it, merges its free lists by a rule of its own."""
    profile = nearest_profile(version)
    ancestors = [each.__name__ for each in getattr(paged_allocator, "__mro__", ())]
    if "NPUPagedTokenToKVPoolAllocator" not in ancestors:
        return profile
    return profile + _ASCEND if profile + _ASCEND in PROFILES else DEFAULT_PROFILE + _ASCEND


def version_warnings(version: Version) -> list[str]:
    if Version(version.public) in TESTED:
        return []
    known = " and ".join(map(str, TESTED))
    return [
        f"SGLang {version} is unknown: the adapter knows {known}. The nearest profile is {nearest_profile(version)}"
    ]


def _ordinal(version: Version) -> int:
    return (version.major * 1000 + version.minor) * 1000 + version.micro
