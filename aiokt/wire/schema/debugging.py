"""What a debugger in a worker and its caller's terminal say to each other.

Each debugger has a topic of its own, since a note from the caller reaches every rank. It sends
`[verb, text]` and waits for the reply: text, or None if the caller has no terminal after all.
"""

from typing import Final

PREFIX: Final = "pdb:"

SAY: Final = "say"  # show the text
ASK: Final = "ask"  # show the text, and reply with a line; an empty reply is the end of input
RESUME: Final = "resume"  # show the text, and give the terminal up

TEXT_LIMIT: Final = 16 * 1024  # characters in one note
LINE_LIMIT: Final = 4096  # bytes in one reply
