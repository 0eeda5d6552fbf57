"""A port of SGLang as a vendor would plug it in. It knows nothing of kvconform."""


def activate() -> str:
    """SGLang calls this at start-up. A real port gives None where its device is absent."""
    return "toy_platform.platform:ToyPlatform"
