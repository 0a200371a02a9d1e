"""Writes back the last whole optimizer step of a call that has failed or was interrupted.

After a call that succeeds, rank 0 sends its changes. After a failure, rank 0 may be dead, a step behind, or halfway
through a step. So each rank that is left reports its `Standing`, and the furthest one becomes the *source*, which sends
its changes in place of rank 0. The other ranks send only their shards and digests.
"""

from collections.abc import Iterable, Mapping

from torchferry._checks import report
from torchferry._launch import failures
from torchferry._launch.protocol import Standing
from torchferry._launch.task import Outcome, Packed, Packer, Task
from torchferry._writeback.links import Scope
from torchferry._writeback.transfer import FinalState, Receiver, Sender

_NOTHING = "Nothing was written back"


def choose_source(standings: Mapping[int, Standing], scope: Scope, error: BaseException) -> int | None:
    """Returns the rank whose state is to be written back. If there is none, it says so in a note on `error`.

    `standings` has the ranks that can still answer. For a trainer only rank 0 will do, because no other rank knows its
    loggers and checkpoints.
    """
    usable = [rank for rank, each in standings.items() if each.is_sound and not (scope.everything and rank)]
    if not usable:
        failures.add_note(error, f"{_NOTHING}, because no rank that could send it had the last whole step.")
    return max(usable, key=lambda rank: (standings[rank].steps, not standings[rank].is_in_step, -rank), default=None)


def pack(task: Task, sender: Sender, is_source: bool, how: Packer[Packed]) -> Packed:
    """In a rank: returns the state that a failed call has left, packed by `how`."""
    task.end_after_failure()
    sender.end_unfinished_step()
    return sender.pack(None, lambda state, others: how(Outcome(state, None, None), others), is_source=is_source)


def apply(
    receiver: Receiver,
    unpacked: Iterable[tuple[int, FinalState]],
    standings: Mapping[int, Standing],
    source: int,
    error: BaseException,
) -> None:
    """In the caller: writes the source's state back. A problem becomes a note on `error`, which it must not hide.

    Args:
        unpacked: Yields each rank with its state. It must unpack a state only when it is asked for it.
    """
    try:
        with receiver.receiving():
            states = dict(unpacked)
        own = standings[source]
        if source not in states:
            failures.add_note(error, f"{_NOTHING}, because rank {source} could not send its state.")
            return
        if states[source].shards and any(standings[rank][:2] != own[:2] for rank in states):
            failures.add_note(error, f"{_NOTHING}, because the ranks' shards are from different steps.")
            return
        # Ranks that train one model have stopped at different lines, and may differ for that reason alone. Comparing
        # them would withhold the write-back for nothing.
        peers = () if any(each.is_synchronized for each in standings.values()) else standings
        withheld = receiver.finish([states.pop(source), *(states[rank] for rank in peers if rank in states)], [])
    except Exception as problem:
        failures.add_note(error, f"The write-back failed too. {type(problem).__name__}: {problem}")
        return
    if own.is_in_step:
        failures.add_note(error, "This came in the middle of an optimizer's step, so some weights may have taken it.")
    paths = withheld.differing or (["The model"] if any(withheld) else [])
    for path, why in report.why_withheld(withheld, paths).items():
        failures.add_note(error, f"{path}: {why}")
