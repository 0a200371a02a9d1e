"""The caller's side of a function that each process calls on its own rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import autograd, dispatch
from torchferry._devices import rng
from torchferry._parallel import checking, dispatcher, plans, randomness, report, tensor
from torchferry._parallel.calls import THIS_THREAD, ModuleCall
from torchferry._parallel.functions import kernels, payloads
from torchferry._parallel.functions.kernels import FunctionCall, InCaller, NotRowwise
from torchferry._parallel.operation import TERM, WORKSPACE, Lead, Operation, Recipe, Share
from torchferry._parallel.placement import Rows
from torchferry._parallel.program import OwnRank
from torchferry._parallel.randomness import Draw
from torchferry._parallel.replicas import LOCK, Replicas
from torchferry._parallel.tensor import SplitTensor

_CHECKER, _IN_CALLER = _context.process.state(checking.Checker), _context.process.state(InCaller)
_ADVICE = "A rowwise function must treat each row by itself. Name any argument that has no rows in `shared`."


class _ChangedByCalls(set[int]):
    """The hashes of the payloads whose functions change what they reach, as by counting their calls."""


class _InReplica(NotRowwise):
    pass


@dataclasses.dataclass
class SplitCall:
    """A call of `function(*arguments)`, in which each process gets `shares` of the arguments."""

    name: str
    function: Callable[..., Any]
    arguments: list[torch.Tensor]
    shares: list[Rows | None]
    #: The rows of each result. The last stand for all further results.
    results: tuple[Rows, ...]
    replicas: Replicas
    module_call: ModuleCall | None
    #: Whether the arguments are each process's own, one after another, and make no sense to the function together.
    is_only_for_parts: bool = False

    def run(self) -> Any:
        """Returns the function's results. If it raises `NotRowwise`, nothing has changed."""
        try:
            payload, reached, self.backwards = dispatch.without_modes(payloads.pack, self.function)
        except Exception as error:
            raise NotRowwise(f"cannot be sent to the replicas. {error}".removesuffix(".")) from None
        self.operands, self.shares = [*self.arguments, *reached], [*self.shares, *[None] * len(reached)]
        # The caller takes gradients for the very tensors that the function reaches, which would run their hooks twice.
        self.is_own = all(type(each) is not SplitTensor and each.is_leaf and not _has_hooks(each) for each in reached)
        kind = self.replicas.device.type
        self.call = FunctionCall(
            payload,
            hash(payload) not in self.replicas.state(_ChangedByCalls),
            len(self.arguments),
            tuple(each.requires_grad and torch.is_grad_enabled() for each in self.operands),
            tuple(not _has_rows(each, share) for each, share in zip(self.operands, self.shares, strict=True)),
            self.results,
            (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None,
            ("cpu" if kind == "cpu" else "device") if _may_draw_apart(self.module_call, self.replicas) else None,
        )
        self.seen_by_backward = self._seen_by_backward() if any(self.call.needs_gradient) else None
        self.state = rng.GlobalState.capture() if _CHECKER.is_on else None
        wholes = [checking.whole_copy(each) for each in self.operands] if self.state else []
        results = _Function.apply(self, *self.operands)  # type: ignore[no-untyped-call]
        if self.was_first and not reached and not _is_packed_as(self.function, payload):
            self.replicas.state(_ChangedByCalls).add(hash(payload))
        (nesting, are_tensors), remaining = self.structure, iter(results)
        if self.state and not self.has_drawn:
            self.compare(results, self.on_whole, wholes)
        del self.operands, self.arguments  # The graph holds this object.
        return dispatch.tree_unflatten([next(remaining) if each else None for each in are_tensors], nesting)

    def _seen_by_backward(self) -> object:
        """Describes the values that the function's own `backward` methods reach now."""
        if not self.backwards:
            return None
        with contextlib.suppress(Exception):
            data, reached, _ = dispatch.without_modes(payloads.pack, self.backwards)
            return data, [(id(each), autograd.version_of(each)) for each in reached]
        return object()

    def is_backward_outdated(self) -> bool:
        """Whether a `backward` would read other values now than the replicas have, which are those of the call."""
        return self._seen_by_backward() != self.seen_by_backward

    def on_whole(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """Calls a copy of the function on whole tensors, for a check or for a gradient that needs a graph."""
        arguments = operands[: self.call.arguments]
        function = payloads.unpack(self.call.payload, operands[len(arguments) :])

        def results_for(given: list[torch.Tensor]) -> list[torch.Tensor]:
            with torch.autocast(*self.call.autocast) if self.call.autocast else contextlib.nullcontext():
                return [each for each in dispatch.tree_leaves(function(*given)) if each is not None]

        if not self.is_only_for_parts:
            return results_for(arguments)
        pairs, ranks = list(zip(arguments, self.shares, strict=False)), range(self.results[0].processes)
        parts = [
            results_for([each.split(rows.counts, rows.dim)[at] if rows else each for each, rows in pairs])
            for at in ranks
        ]
        return [torch.cat(each, self.results[: at + 1][-1].dim) for at, each in enumerate(zip(*parts, strict=True))]

    def repeats(self, operands: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
        """Whether the function still gives these results. If not, its forward pass reads a changed value too."""
        pairs = zip(self.on_whole([each.clone() for each in operands]), map(checking.whole_copy, results), strict=True)
        return all(torch.allclose(now, before, equal_nan=True) for now, before in pairs)

    def gradients_on_whole(self, operands: list[Any], gradients: Sequence[Any], *, create_graph: bool) -> list[Any]:
        needed = self.call.needs_gradient
        with torch.enable_grad():
            own = [
                each.view_as(each).requires_grad_() if is_needed else each
                for each, is_needed in zip(operands, needed, strict=True)
            ]
            pairs = [pair for pair in zip(self.on_whole(own), gradients, strict=True) if pair[1] is not None]
            roots, seeds = zip(*pairs, strict=True)
            inputs = [each for each, is_needed in zip(own, needed, strict=True) if is_needed]
            found = iter(torch.autograd.grad(roots, inputs, seeds, create_graph=create_graph, allow_unused=True))
        return [next(found) if is_needed else None for is_needed in needed]

    def compare(self, results: Sequence[Any], on_whole: Callable[..., Any], operands: list[torch.Tensor]) -> None:
        assert self.state is not None
        with _CHECKER.paused(), dispatch.as_in_a_new_thread():
            arguments = f"The function `{self.name}`", results, on_whole, operands, self.state, _ADVICE
            _as_outermost(dispatch.without_modes, _CHECKER.compare, *arguments)

    @dispatch.on_kernels
    def forward(self) -> tuple[torch.Tensor, ...]:
        """Runs the function in all processes. Returns the workspace and then its results."""
        replicas, rows = self.replicas, self.results[0]
        operands = [_as_shared(each, share) for each, share in zip(self.operands, self.shares, strict=True)]
        key = _key_for((self.call, *self.shares), operands)
        if isinstance(plan := replicas.plans.get(key), NotRowwise):
            raise NotRowwise(*plan.args)
        replicas.follow_environment()
        _IN_CALLER.function, _IN_CALLER.is_first = self.function if self.is_own else None, plan is None
        _IN_CALLER.has_written, before = False, rng.GlobalState.capture()
        seed = randomness.prepare(Draw.APART, Lead("", rows), None, replicas) if self.call.own_generator else None
        try:
            outputs: list[Share] = [WORKSPACE, *self.results]
            plan = plan or _plan(kernels.forward, [self.call], operands, self.shares, outputs, rows, replicas)
            results: tuple[torch.Tensor, ...] = _as_outermost(plan.run, replicas, operands, seed)
            self.structure, self.has_drawn = _IN_CALLER.structure, _IN_CALLER.has_drawn
            # A replica may lack what only the caller has loaded. Asking is a wait, so it is done once.
            if _IN_CALLER.is_first and (error := replicas.confirm([])[0]) is not None:
                raise _InReplica(f"has raised {error!r} in a replica") from error
        except (NotRowwise, plans.Declined) as error:
            cause = error if isinstance(error, NotRowwise) else error.__cause__
            why = cause if isinstance(cause, NotRowwise) else NotRowwise(f"has raised {cause!r} for some of the rows")
            if not _IN_CALLER.is_first or _IN_CALLER.has_written:
                raise RuntimeError(f"The rowwise function `{self.name}` {why}.") from error
            before.restore(seed_device=False)
            # An error is not remembered. It may be due to these very values, and then the whole call raises it too.
            if type(cause) is NotRowwise:
                replicas.plans[key] = NotRowwise(*why.args)
            raise NotRowwise(*why.args) from None
        finally:
            _IN_CALLER.function = None
        if self.has_drawn and self.module_call is not None and self.module_call.settings.exact_random:
            self.module_call.settings.report.has_fused_dropout = True
        self.was_first, replicas.plans[key] = _IN_CALLER.is_first, plan
        replicas.flush()
        return results

    @dispatch.on_kernels
    def backward(self, workspace: torch.Tensor, gradients: Sequence[Any]) -> list[Any]:
        replicas, needed = self.replicas, self.call.needs_gradient
        given = tuple(at for at, each in enumerate(gradients) if each is not None)
        wanted: list[Share] = [WORKSPACE, *(self.results[min(at, len(self.results) - 1)] for at in given)]
        operands = [workspace, *map(_as_shared, (gradients[at] for at in given), wanted[1:])]
        replicas.check()
        replicas.follow_environment()
        arguments = given, autograd.keeps_graph()
        if (plan := replicas.plans.get(key := _key_for((self.call, *self.shares, *arguments), operands))) is None:
            outputs = [share or TERM for share, is_needed in zip(self.shares, needed, strict=True) if is_needed]
            plan = _plan(kernels.backward, arguments, operands, wanted, [*outputs, TERM], self.results[0], replicas)
        before = None if plan.has_run else rng.GlobalState.capture()
        try:
            *found, flags = _as_outermost(plan.run, replicas, operands)
        except plans.Declined as error:
            assert before is not None
            before.restore(seed_device=False)
            raise error.__cause__ or error from None
        replicas.plans[key] = plan
        replicas.flush()
        # A gradient is None only if no process has used that input. Asking is a wait, which is seldom needed.
        are_used = _IN_CALLER.structure if all(_IN_CALLER.structure) else tensor.read(flags).tolist()
        remaining = (each if is_used else None for each, is_used in zip(found, are_used, strict=True))
        return [next(remaining) if is_needed else None for is_needed in needed]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: SplitCall, *operands: torch.Tensor) -> Any:
        with LOCK:
            workspace, *results = split.forward()
        local = kernels.graph_in(workspace._ferry_storage.local)  # type: ignore[attr-defined]
        ctx.mark_non_differentiable(
            *(each for each, own in zip(results, local.results, strict=True) if not own.requires_grad)
        )
        ctx.set_materialize_grads(False)
        ctx.split, ctx.saved = split, (workspace, operands)
        # An alias shares its tensor's version. The results themselves would make a cycle with their node.
        ctx.versions = [(each.detach(), autograd.version_of(each)) for each in (*operands, *results)]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.saved is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        split, (workspace, operands) = ctx.split, ctx.saved
        # Autograd raises if a saved tensor has been overwritten, but the graph of the parts knows of no such write.
        local = kernels.graph_in(workspace._ferry_storage.local)
        for part, (whole, version) in zip((*local.inputs, *local.results), ctx.versions, strict=True):
            if autograd.version_of(whole) != version:
                torch.autograd.graph.increment_version(part)
        results = [whole for whole, _ in ctx.versions[len(operands) :]]
        if not autograd.keeps_graph():
            ctx.saved = ctx.versions = None
        if torch.is_grad_enabled():  # The processes' own graphs cannot become part of the caller's.
            if split.has_drawn:
                raise RuntimeError(
                    f"The rowwise function `{split.name}` draws random numbers, so it has no double backward."
                )
            return None, *_as_outermost(split.gradients_on_whole, list(operands), gradients, create_graph=True)
        is_outdated = split.is_backward_outdated()
        try:
            if is_outdated:
                raise NotRowwise("reads a value that has changed since the call. Pass that value as an argument")
            with LOCK:
                found = split.backward(workspace, gradients)
        except NotRowwise as why:
            if split.has_drawn:
                raise
            if split.module_call is not None:
                reason = f"the backward pass of the rowwise function `{split.name}` {why}"
                split.module_call.settings.report.warn(report.Place.here(reason), "backward pass")
            wholes = [checking.whole_copy(each) for each in operands]
            if is_outdated and not _as_outermost(split.repeats, wholes, results):
                raise RuntimeError(f"The backward pass of the rowwise function `{split.name}` {why}.") from None
            return None, *_as_outermost(split.gradients_on_whole, wholes, gradients, create_graph=False)
        if split.state and not split.has_drawn:
            with _CHECKER.paused():
                wholes = [checking.whole_copy(each) for each in operands]
                seeds = [each if each is None else checking.whole_copy(each) for each in gradients]
            split.compare(
                found, functools.partial(split.gradients_on_whole, gradients=seeds, create_graph=False), wholes
            )
        return None, *found


def _plan(
    kernel: Callable[..., Any],
    arguments: Sequence[Any],
    operands: list[torch.Tensor],
    wanted: Sequence[Share],
    outputs: Sequence[Share],
    rows: Rows,
    replicas: Replicas,
) -> plans.Compute:
    operator = dispatcher.operator_of(kernel)
    op = Operation(operator, (0, *arguments, operands), {}, None, None, None)
    recipe = Recipe(rows.processes, list(wanted), outputs, {"rank": OwnRank()}, rows=rows, repeats_last=True)
    return plans.Compute(op, recipe, replicas)


def _as_outermost(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps the modules that the user's function calls from starting splits of their own."""
    was_inside = THIS_THREAD.is_inside
    try:
        THIS_THREAD.is_inside = True
        return function(*args, **kwargs)
    finally:
        THIS_THREAD.is_inside = was_inside


def _is_packed_as(function: Callable[..., Any], payload: bytes) -> bool:
    with contextlib.suppress(Exception):
        return dispatch.without_modes(payloads.pack, function).data == payload
    return False


def _has_hooks(value: torch.Tensor) -> bool:
    return value.requires_grad and autograd.has_hooks(value)


def _has_rows(value: Any, share: Share) -> bool:
    is_current = (
        share is not None and tensor.is_split(value) and value._ferry_form.layout is value._ferry_storage.layout
    )
    return bool(is_current and value._ferry_storage.replicas.is_usable and value._ferry_form.placement == share)


def _as_shared(value: torch.Tensor, share: Share) -> torch.Tensor:
    """Returns a tensor that has these rows already, or else a whole one, from which a plan sends what is needed."""
    return tensor.read(value) if type(value) is SplitTensor and not _has_rows(value, share) else value


def _key_for(constants: Sequence[Any], operands: list[torch.Tensor]) -> tuple[Any, ...]:
    key = [*constants, torch.get_default_dtype()]
    if dispatcher.describe(operands, key, []) is False:
        raise NotRowwise("has a tensor that is not an ordinary, dense one")
    return tuple(key)


def _may_draw_apart(call: ModuleCall | None, replicas: Replicas) -> bool:
    """Whether each process may draw for itself: with `exact_random=False`, or in an accelerator's fused kernel."""
    if call is None or not call.may_draw_apart or autograd.is_in_backward() or autograd.has_saved_tensor_hooks():
        return False
    return torch.is_grad_enabled() and (not call.settings.exact_random or replicas.device.type != "cpu")
