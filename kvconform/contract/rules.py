"""The rules that hold for every component. Each component's own are beside its cases."""

from typing import NamedTuple


class Rule(NamedTuple):
    """One sentence of the contract. The id never changes."""

    id: str
    text: str


COMPLETES = Rule("call.completes", "A legal call raises no error.")
INPUTS_UNCHANGED = Rule("call.inputs-unchanged", "A call changes neither its inputs nor the memory around them.")
RESULTS_LAST = Rule("call.results-last", "A result belongs to the caller: later calls do not change it.")
ILLEGAL_REFUSED = Rule(
    "call.illegal-refused", "With `debug` on, an illegal call raises IllegalCallError and changes nothing."
)
SIGNATURE = Rule("call.signature", "A method has SGLang's name, and takes SGLang's arguments in their order.")
NO_CRASH = Rule("call.no-crash", "A call does not end the process.")
IN_TIME = Rule("call.in-time", "A call ends within the time limit.")

MAX_VARIANTS = 8
NO_WAIT = Rule("call.no-wait", "A call that the backend lists in `never_waits` never waits for the device.")
IN_BOUNDS = Rule("kernel.in-bounds", "Each load and store of a watched kernel stays inside one of its tensors.")
ANY_ORDER = Rule("kernel.any-order", "A watched kernel gives the same bytes in any order of its program instances.")
FEW_VARIANTS = Rule(
    "kernel.few-variants",
    f"Whatever the lengths, a component needs at most {MAX_VARIANTS} sets of compile-time constants for a watched "
    "kernel and one choice of argument types.",
)

OF_COST = (NO_WAIT.id, FEW_VARIANTS.id)
"""The ids of the rules that a port can break and still give the right results."""
OF_THE_PROCESS = (NO_CRASH.id, IN_TIME.id)
"""The ids of the rules that end a worker process when they are broken."""
