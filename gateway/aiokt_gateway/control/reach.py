"""Whose fault it is that a pod does not answer: its own, or that of a gateway which is cut off. No I/O."""

from aiokt.wire.schema.resuming import RESUME_WINDOW

_LONGEST_EXCUSE = 600.0  # after which new pods are worth a try, whatever is at fault


class Reach:
    """Of one pod. `peers` is shared by all the pods that this gateway has reached, and still dials."""

    def __init__(self, peers: set["Reach"], window: float) -> None:
        self.connected = False
        self.was_reached = False
        # Seconds spent on the attempts that have failed since the last good one:
        self.blamed = 0.0
        self.excused = 0.0
        self._peers = peers
        self._window = max(window, RESUME_WINDOW)

    @property
    def is_in_doubt(self) -> bool:
        """Whether no other pod shows that the gateway's own network works."""
        return self.was_reached and not any(peer.connected for peer in self._peers)

    def succeeded(self) -> None:
        self.connected = self.was_reached = True
        self.blamed = self.excused = 0.0
        self._peers.add(self)

    def failed(self, seconds: float, *, host_answers: bool) -> None:
        """A frozen pod's kernel still takes connections. So does a proxy whose far side is cut off."""
        signs = (len(self._peers) > 1) + (not host_answers) if self.is_in_doubt else 0
        if self.excused < (0.0, self._window, max(self._window, _LONGEST_EXCUSE))[signs]:
            self.excused += seconds
        else:
            self.blamed += seconds

    def leave(self) -> None:
        self._peers.discard(self)
