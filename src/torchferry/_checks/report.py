"""In the caller: the one warning about what the ranks' guards have found."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchferry._checks.lost_changes import Finding
from torchferry._util.user_warnings import WriteBackWarning, listed, warn
from torchferry._writeback.transfer import Withheld


class Advice(NamedTuple):
    """The fix for a lost change to a model, or None where the user discards those, and the fix for any other."""

    for_model: str | None
    for_value: str


_RETURN_IT = "Return it from the function, or wrap it in torchferry.proxy()."
_KEEP_IT = "Keep it in an attribute of the model or of a callback."
FOR_FUNCTION = Advice("Return its state_dict() from the function.", _RETURN_IT)
DISCARDING = Advice(None, _RETURN_IT)
FOR_TRAINER = Advice(_KEEP_IT, _KEEP_IT)


def lost(by_rank: Sequence[list[Finding]], *, are_tracked: bool) -> list[Finding]:
    """The changes that no result has, among those that the write-back handles or among those that it does not."""
    found = [each for findings in by_rank for each in findings if each.is_tracked == are_tracked]
    returned = {each.path for each in found if each.is_returned}
    returned |= {each.path for each in found} - {each.path for each in found if not each.is_matched}
    if any(each.is_returned and each.is_weights for each in found):  # the function has chosen what to keep of its run
        returned |= {each.path for each in found if each.path == each.owner and not each.is_weights}
    found = [each for each in found if each.path not in returned and each.owner not in returned]
    named = {each.path for each in found}
    return [each for each in found if each.path == each.owner or each.owner not in named]


def differing(by_rank: Sequence[list[Finding]]) -> list[Finding]:
    """What has come back from rank 0, while another rank has changed it to something else."""
    first = {(each.path, each.digest) for each in by_rank[0]}
    others = (each for findings in by_rank[1:] for each in findings if each.is_tracked and each.digest is not None)
    found = [each for each in others if (each.path, each.digest) not in first]
    # The optimizers of different models differ too.
    has_weights = any(each.is_weights for each in found)
    return [each for each in found if each.is_weights or not (has_weights and each.path == each.owner)]


def why_withheld(withheld: Withheld, paths: Iterable[str]) -> dict[str, str]:
    if withheld.reasons:
        text = f"It cannot come back whole, so yours is as it was. {' '.join(withheld.reasons[:3])}"
    else:
        text = (
            "The ranks ended with different weights, so yours is as it was. To train one model, wrap it in "
            "torchferry.ddp(). To take rank 0's, pass write_back=True, and to discard them all, write_back=False."
        )
    return dict.fromkeys(paths, text)


def _unreturned(withheld: Withheld, by_rank: Sequence[list[Finding]]) -> list[str]:
    """The withheld models that the ranks have changed, unless the function has returned them."""
    found = [each for findings in by_rank for each in findings if each.is_tracked and each.owner]
    changed = (
        {each.owner or "" for each in lost(by_rank, are_tracked=True) if each.owner} if withheld.reasons else set()
    )
    return sorted(changed | withheld.differing - {each.owner for each in found if each.is_returned and each.is_weights})


def warn_of(
    lost: list[Finding], differing: list[Finding], withheld: Withheld, by_rank: Sequence[list[Finding]], advice: Advice
) -> None:
    lines = why_withheld(withheld, _unreturned(withheld, by_rank)) | {
        each.path: f"The ranks changed their copies, and yours is as it was. {fix}"
        for each in lost
        if (fix := advice[each.owner is None])
    }
    for each in differing:
        lines[each.path] = (
            "The ranks ended with different weights, and you have rank 0's. DistributedDataParallel averages only "
            "the parameters that it holds, and that are trainable as it is made. Have it wrap these, as in "
            "torchferry.ddp(model), and make any other change to them in all ranks alike."
            if each.is_weights
            else "You have rank 0's value, and another rank held a different one. To have that of all ranks, join "
            "them in the ranks with torchferry.gather(), all_gather or all_reduce."
        )
    if lines:
        text = listed([f"{path}: {line}" for path, line in lines.items()])
        warn(f"Not all that the ranks did has come back:{text}", WriteBackWarning)
