"""Chooses how the ranks of a first call start: as forks of the caller if that is safe, or else from the template."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Callable

import torch

from torchferry import _context
from torchferry._compat import dispatch, flags
from torchferry._launch import calls
from torchferry._pickling.pack_context import Route
from torchferry._pickling.packing import Payload
from torchferry._sending import checked, forks
from torchferry._sending.inheriting import NotSafe
from torchferry._state import destination, libraries, main_script
from torchferry._state.inference import per_rank
from torchferry._workers import fork_safety, start
from torchferry._workers.late_imports import LateImports
from torchferry._workers.template import warming


def pack(
    sent: object,
    names: checked.Roots,
    unsendable: checked.Unsendable,
    pickled: Callable[[], Payload],
    *,
    copies: bool,
    records: list[object],
) -> Payload:
    """Returns the payload for ranks that are all yet to start.

    Args:
        pickled: Packs for ranks that have nothing yet.
        copies: Whether even a fork needs that payload, to make its objects anew from it.
        records: The caller's records of the objects that it sends, which a fork has no use for.
    """
    try:
        _check_process(unsendable)
        if destination.current() is not None and unsendable != "fork":
            _check_lasting()
        checked.announce(sent, Route.LAUNCH, names, unsendable)
        main_script.current(starting=True)
        reached = forks.Reached(sent, as_they_are := dict[int, object]())
        reached.check_ranks(is_only_call=destination.current() is None)
        if _import_ahead(reached):
            _check_process(unsendable)  # an import may have started a thread
        payload = None if copies else forks.pack(sent, reached, as_they_are, records)
        if payload is None:
            payload = pickled()
            payload.prefers_forks = True
    except NotSafe as why:
        logging.getLogger("torchferry").debug("The ranks are not forks of the caller, because %s.", why)
        warming.prepare(*_context.process.state(LateImports))
        payload = pickled()
    per_rank.warn_of_unguarded_script()
    if payload.is_for_forks and (receivers := destination.current()) is not None:
        libraries.note_forks(receivers)
    return payload


def _check_process(unsendable: checked.Unsendable) -> None:
    if unsendable in ("proxy", "drop"):
        raise NotSafe(f'only pickling shows what unsendable="{unsendable}" is to leave behind')
    if unsendable != "fork" and not _context.may_fork():
        raise NotSafe("TORCHFERRY_FORK is set to 0")
    if reason := start.fork_obstacle()(unsendable == "fork"):
        raise NotSafe(reason)


def _check_lasting() -> None:
    """Forks never leave the `with` blocks that the caller is in, so ranks that stay up would keep their effects."""
    modes = calls.Modes.capture()
    if not modes.grad or modes.inference or modes.autocast or modes.default_device.type != "cpu" or dispatch.modes():
        raise NotSafe("they would stay in the present mode, such as `autocast`, for all later calls")
    if name := libraries.first_patch():
        raise NotSafe(f"they would keep the patch of `{name}` after the caller has undone it")
    if name := fork_safety.awaited_file():
        raise NotSafe(f"they would hold {name} after the caller has closed it")


def _import_ahead(reached: forks.Reached) -> bool:
    """Imports here, once, what each fork would. Returns whether there was anything."""
    late = _context.process.state(LateImports)
    # The first optimizer or DDP wrapper of a process imports torch's compiler, which takes a second.
    has_model = any(isinstance(code, type) and issubclass(code, torch.nn.Module) for code in reached.code)
    missing = [name for name in (*(flags.LATE_IMPORTS[:1] if has_model else ()), *late) if name not in sys.modules]
    for name in missing:
        with contextlib.suppress(Exception):  # a rank that needs it will say why it fails
            importlib.import_module(name)
        if name not in sys.modules:
            late.pop(name, None)
    return bool(missing)
