"""The entry point that SGLang calls in each of its processes. Unless a variable is set, it imports nothing."""

import os

WATCH, SERVE = "KVCONFORM_WATCH", "KVCONFORM_SERVE"


def register() -> None:
    folder, backend = (os.environ.get(name, "").strip() for name in (WATCH, SERVE))
    if folder or backend:
        try:
            from kvconform.live import hooks

            hooks.install_after_other_plugins(folder, backend)
        except Exception as error:
            raise refusal(error) from error


def refusal(error: Exception) -> SystemExit:
    """SGLang logs a plug-in's Exception and goes on, so a server would seem to be watched or served."""
    asked = " and ".join(name for name in (WATCH, SERVE) if os.environ.get(name, "").strip())
    return SystemExit(f"kvconform: {asked} cannot be followed: {type(error).__name__}: {error}")
