"""The rules of streaming sessions. The lifecycle's rules on owners, locks and content hold for parked rows too."""

from kvconform.contract.rules import Rule

OPEN = Rule("session.open", "A session opens with no tokens and no row. An id that is in use is refused.")
TURN = Rule(
    "session.turn",
    "A turn's prompt is the finished turns' tokens and then its own. A session that is unknown, is closing or has a "
    "turn in flight refuses it, and nothing changes.",
)
RESUME = Rule(
    "session.resume",
    "A turn takes over its session's parked row and lock, and rewinds the row to before its last token. If that would "
    "leave nothing, cut into the tree's part or not fit the Mamba state, the row is freed and the turn matches anew.",
)
SHARE = Rule(
    "session.share", "A turn that matched in the tree shares its prompt. One that resumed a row shares nothing."
)
FINISH = Rule(
    "session.finish",
    "A finished turn's row is parked with its lock and its states. The whole pages after the turn's end are freed.",
)
STATE = Rule(
    "session.state",
    "With speculation, a parked Mamba row ends at its latest tracked state, and the next turn starts from a copy.",
)
RETRACT = Rule("session.retract", "A retraction parks the row, and the turn stays in flight.")
ABORT = Rule(
    "session.abort",
    "An abort drops the turn's tokens. If the turn has been admitted, it frees the row, the lock and the states. "
    "Otherwise a parked row stays.",
)
CLOSE = Rule(
    "session.close",
    "A close frees the parked row, its lock and its states. With a turn in flight, it waits for a reap after its end.",
)
HELD = Rule(
    "session.held",
    "The held sizes count the parked rows, their states and their own whole pages, and no row that a turn runs on.",
)
