"""The errors that are part of the contract."""


class IllegalCallError(ValueError):
    """The caller broke a precondition. The component is as it was before the call."""


class BackendUnavailableError(RuntimeError):
    """The backend cannot run on this machine or device. The message says why."""
