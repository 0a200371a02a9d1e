"""Sets the pickler up to send the user's variables with their code."""

import functools

from torchferry import _context
from torchferry._graph import ownership
from torchferry._pickling import names, packing
from torchferry._pickling.pack_context import Call, PackContext, ProgramState, Route
from torchferry._state import destination, edited_modules, main_script, reloading, top_level
from torchferry._state.namespaces import Namespaces
from torchferry._state.reachable import Reach


def attempt(route: Route, *, is_only_a_question: bool = False) -> packing.Attempt:
    """Returns the plan for packing on this route.

    Packing to start a worker decides whether the script's top level runs there, and the decision holds for later
    messages to that worker. With `is_only_a_question`, as for `explain`, nothing is decided.
    """
    if route.starts:
        edited_modules.find(ownership.user_modules())
    script = None if route is Route.BYTES else main_script.current(starting=route.starts and not is_only_a_question)
    return with_script(route, script)


def with_script(route: Route, script: main_script.Script | None) -> packing.Attempt:
    return packing.Attempt(route, functools.partial(_begin, script))


def _begin(script: main_script.Script | None, ctx: PackContext) -> ProgramState:
    known, edits = ctx.state(names.Names), _context.process.state(edited_modules.SourceRecords).last_found
    known.edited, ctx.state(Namespaces).script = edits.by_value, script
    if script is not None:
        known.in_main = script.top_level - script.rebound
    if ctx.route is Route.LAUNCH and not ctx.is_trial:
        ctx.prelude["modules"] = Call(top_level.expect, list(ownership.user_modules()))
    if ctx.route.starts and destination.current() is not None:
        ctx.prelude["edits"] = Call(reloading.follow, edits, reloading.has_autoreload())
    elif ctx.route.starts and (edits.earlier or edits.by_value):
        ctx.prelude["edits"] = Call(edited_modules.serve, edits)
    return ctx.state(Reach)
