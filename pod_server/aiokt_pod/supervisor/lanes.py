"""A call's lanes on a pod's workers. A stuck worker may hand back one that it never began.

The gateway cannot send that again, since other workers have run theirs. So the next worker gets it.
"""

from aiokt.wire.calls.fanout import Branch, Fanout
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.protocol.frames import CALL, ERROR, Frame
from aiokt_pod.supervisor.process import WorkerProcess


class WorkerFanout(Fanout):
    def on_branch_reply(self, branch: Branch, frame: Frame) -> None:
        worker, has_arguments = branch.downstream, self.frame[6] is not None  # large ones only pass through
        assert isinstance(worker, WorkerProcess)
        if frame[0] == ERROR and frame[2] and has_arguments and worker.returned is not None:
            worker.returned.append(branch)
        else:
            super().on_branch_reply(branch, frame)


def take_from(worker: WorkerProcess) -> list[Branch]:
    returned, worker.returned = worker.returned or [], None
    return returned


def resend(lanes: list[Branch], worker: Caller) -> None:
    while lanes:
        lane = lanes.pop(0)
        if lane.fanout.failure is not None:
            lane.on_reply([ERROR, lane.call, False, CANCELLED])
        else:
            lane.downstream, lane.call = worker, worker.open(lane)
            lane.send([CALL, *lane.fanout.frame[1:]])


def fail(lanes: list[Branch], error: Error) -> None:
    while lanes:
        lane = lanes.pop(0)
        lane.on_reply([ERROR, lane.call, False, pack_failure(error)])
