"""Where each operator goes: to a plan, or to the caller's own kernel with whole tensors.

An operator arrives here if it has a split operand, wherever that happens. During a parallel module's call, and during a
backward pass, a `SplitMode` also brings the operators that have none, since one of those may start a split.

    _dispatch ── a split operand ──► _on_split ── a plan ──► a view, or a step in every process
        │                                ▲  └──── none ───► _on_whole
        └────── none ──► _on_plain ──────┘ a start              │
                             ▲──────────────────────────────────┘

This is the hot path. A plan is looked up by the operator and the forms of its arguments, and is otherwise worked out by
`plans`. Autograd lies above all this, and sees only ordinary operators on tensors of the whole batch's shape.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import autograd, dispatch
from torchferry._launch import failures
from torchferry._parallel import (
    calls,
    checking,
    costs,
    indexing,  # noqa: F401 - importing it registers its rules
    placement,
    plans,
    randomness,
    report,
    starts,
    storage,
    tensor,
    variants,
    views,
    whole,
)
from torchferry._parallel.gradients import Gradients
from torchferry._parallel.mode import MeasuringMode, SplitMode, note_whole
from torchferry._parallel.operation import Lead, Operation, Operator, Run, Steps
from torchferry._parallel.plans import Compute, Move
from torchferry._parallel.randomness import Draw
from torchferry._parallel.replicas import LOCK, Replicas, raise_if_aborted
from torchferry._parallel.tensor import SplitTensor

#: The plans are dropped at this number. Sequence lengths may differ in every step, and each needs new plans.
_MOST_PLANS = 20_000
_CONSTANTS = frozenset([bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format])
_GRADIENTS = _context.process.state(Gradients)
_CHECKER = _context.process.state(checking.Checker)
_CLONE = torch.ops.aten.clone.default
#: What a mode is told of the types of operands that are all plain. Some versions of torch name `Tensor`.
_PLAIN = ((), (torch.Tensor,))
#: The operators are keyed by the id of torch's object, whose own hash is written in Python and so is slow.
_OPERATORS: dict[int, Operator] = {}


def operator_of(call: Any) -> Operator:
    if (operator := _OPERATORS.get(id(call))) is None:
        _OPERATORS[id(call)] = operator = Operator(call)
        operator.may_start, operator.is_heavy = starts.may_start(operator), operator.name in starts.HEAVY
    return operator


@dispatch.never_compile
def _dispatch(source: Any, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Handles one operator. `source` is the active `SplitMode`, or else the class of the split operand."""
    kwargs = kwargs or {}
    if (operator := _OPERATORS.get(id(call))) is None:
        if not dispatch.is_overload(call):
            args, kwargs = dispatch.tree_map_only(SplitTensor, tensor.unwrapped, (args, kwargs))
            return call(*args, **kwargs)
        operator = operator_of(call)
    mode = None if source is SplitTensor else source
    try:
        if mode is not None and (operator.draws or _GRADIENTS.additions):
            _GRADIENTS.add_to(each for _, each in operator.tensors(args, kwargs))
            if operator.draws and (result := _repeat_draw(mode, operator, args, kwargs)) is not None:
                return result
        if SplitTensor not in types:
            if operator.may_start and types in _PLAIN:
                return _on_plain(mode, operator, args, kwargs)
            return operator.call(*args, **kwargs)
        leaf = autograd.accumulating_leaf() if operator.accumulates else None
        if leaf is not None and _accumulate_later(mode, operator, leaf, args):
            return args[0]
        if operator.has_views and (result := views.view(operator, args, kwargs)) is not None:
            return result
        with LOCK:
            if len(types) > 1 and set(types) - {SplitTensor, torch.Tensor}:  # another subclass knows nothing of ours
                return _on_whole(mode, operator, args, kwargs, may_start=False)
            return _on_split(mode, operator, args, kwargs)
    except RuntimeError:
        with LOCK:
            raise_if_aborted()
        raise


@dispatch.never_compile
def _measure(mode: MeasuringMode, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Adds an operator to its call's cost, and then handles it."""
    assert mode.call is not None and mode.call.cost is not None
    cost = mode.call.cost
    cost.operators += 1
    if not dispatch.is_overload(call) or (operator := operator_of(call)).has_views:
        return _dispatch(mode, call, types, args, kwargs)
    if starts.has_nested(operator, args, kwargs or {}):
        return _dispatch(mode, call, types, args, kwargs)
    operands = [each for _, each in operator.tensors(args, kwargs or {})]
    weights = {id(each): each for each in operands if starts.is_weight(each)}
    trained = (each for each in weights.values() if each.requires_grad and mode.call.is_training)
    cost.weights.update((dispatch.storage_id(each), each.numel()) for each in trained)
    if len(weights) == len(operands):
        return _dispatch(mode, call, types, args, kwargs)
    # Every process reads all of a weight, so sharing out saves none of that.
    cost.work += costs.work_of(operator.name, [each.shape for each in operands])
    cost.work -= sum(each.numel() for each in operands[operator.name in costs.LOOKUPS :] if id(each) in weights)
    result = _dispatch(mode, call, types, args, kwargs)
    cost.work += result.numel() if isinstance(result, torch.Tensor) else 0
    return result


def _accumulate_later(mode: SplitMode | None, operator: Operator, leaf: torch.Tensor, args: Any) -> bool:
    """Notes that autograd sets a leaf's `.grad`, or adds to it. Returns True if the addition has been put off."""
    gradient = next((each for each in reversed(args) if type(each) is SplitTensor), None)
    if gradient is None:
        return False
    with LOCK:
        _GRADIENTS.expect(leaf, gradient)
        is_addition = operator.name == "add_" and mode is not None and args[0] is leaf.grad
        if is_later := is_addition and _GRADIENTS.can_add_later(leaf, args[0], gradient):
            _GRADIENTS.add_later(args[0], gradient)
    return is_later


def install() -> None:
    """Makes `_dispatch` the handler itself. One that called it would cost another frame for every operator."""
    SplitMode.__torch_dispatch__ = _dispatch  # type: ignore[method-assign]
    MeasuringMode.__torch_dispatch__ = _measure  # type: ignore[assignment, method-assign]
    SplitTensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]


def describe(values: Any, key: list[Any], operands: list[Any]) -> Any:
    """Adds all that a rule may look at to `key`, and the tensors to `operands`.

    Returns the replicas of the last split tensor, or None if there is none. Returns False if a split tensor's storage
    has changed since it was made, if it is a single row, or if a value is of a kind that no plan takes.
    """
    replicas = None
    for value in values:
        cls = type(value)
        if cls is SplitTensor:
            form, memory = value._ferry_form, value._ferry_storage
            if form.layout is not memory.layout or form.placement is None:
                return False
            replicas = memory.replicas
            key.append(form)
            operands.append(value)
        elif cls is int:
            key.append(value)
        elif cls is list or cls is tuple:
            if not value or type(value[0]) is int:
                key.append((list, *value))
            elif (inner := describe((list, *value, list), key, operands)) is False:
                return False
            else:
                replicas = inner or replicas
        elif cls in _CONSTANTS or value is list:
            key.append((value,))
        elif cls is float:
            key.append(value.hex())
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            key.append((value.shape, value.stride(), value.dtype, value.device))
            operands.append(value)
        elif cls is complex:
            key.append(repr(value))
        else:
            return False
    return replicas


def _on_split(
    mode: SplitMode | None,
    operator: Operator,
    args: Any,
    kwargs: dict[str, Any],
    lead: Lead | None = None,
    replicas: Replicas | None = None,
    draw: Draw | None = None,
) -> Any:
    """Runs an operator by its plan. With `lead` and `replicas`, it splits that operand, even if it is whole."""
    key: list[Any] = [operator, torch.get_default_dtype(), lead, *kwargs]
    operands: list[Any] = []
    found = operator.rule is not None and describe((*args, *kwargs.values()) if kwargs else args, key, operands)
    if found is False or (found and found.fate is not None):
        if lead is not None:  # Another start would only come here again.
            return _on_whole(mode, operator, args, kwargs, may_start=False)
        return _without_plan(mode, operator, args, kwargs)
    if (replicas := replicas or found) is None:
        return _on_plain(mode, operator, args, kwargs)
    call, context = None if mode is None else mode.call, None
    if operator.draws:
        key.append(draw := draw or randomness.choose(operator.named(args, kwargs), call))
    if operator.context is not None:
        key.append(context := operator.context(operator.named(args, kwargs)))
    try:
        plan = replicas.plans[tuple(key)]
    except KeyError:
        if len(replicas.plans) >= _MOST_PLANS:
            replicas.plans.clear()
        op = Operation(operator, args, kwargs, lead, draw, context)
        plan = replicas.plans[tuple(key)] = plans.plan_for(op, replicas)
    kind = type(plan)
    if _CHECKER.is_on and kind in (Compute, Steps):
        again = functools.partial(_on_split, mode, operator, args, kwargs, lead, replicas if lead else None, draw)
        return _CHECKER.run(operator, args, kwargs, draw, again)
    if kind is Compute:
        if plan.is_in_caller and (result := _in_caller(mode, operator, args, kwargs, lead, replicas)) is not None:
            return result
        try:
            return plan.run(replicas, operands, draw and randomness.prepare(draw, plan.lead, call, replicas))
        except plans.Declined:
            pass
    elif kind is Move:
        for at in plan.summed:
            storage.add_up(operands[at]._ferry_storage, to_all=plan.to_all)
        for each in operands:
            tensor.note_replication(each)
        moved = {id(operands[at]): _gathered(operands[at], to_all=plan.to_all) for at in plan.gathered}
        args, kwargs = whole.replaced(args, kwargs, moved)
        return _on_split(mode, operator, args, kwargs, lead, replicas if lead else None, draw if lead else None)
    elif kind is Steps:
        given = operator.named(args, kwargs)
        if lead is not None:
            given[lead.name] = _split_copy(given[lead.name], lead, replicas)
        return plan.function(_run_for(mode, replicas), **given)
    return _on_whole(mode, operator, args, kwargs, may_start=lead is None)


def _run_for(mode: SplitMode | None, replicas: Replicas | None) -> Run:
    def run(kernel: Any, *args: Any, lead: Lead | None = None, **kwargs: Any) -> Any:
        return _on_split(mode, operator_of(kernel), args, kwargs, lead, replicas if lead else None)

    return run


def _gathered(operand: SplitTensor, *, to_all: bool) -> torch.Tensor:
    has_rows = type(operand._ferry_form.placement) is placement.Rows
    return tensor.replicated(operand) if to_all and has_rows else tensor.read(operand)


def _in_caller(
    mode: SplitMode | None, operator: Operator, args: Any, kwargs: Any, lead: Lead | None, replicas: Replicas
) -> Any:
    """Splits a layer whose input is a sum over rows, such as pooled features. Returns None if there is no start."""
    if not operator.is_heavy or lead is not None or mode is None or mode.call is None or autograd.is_in_backward():
        return None
    start = starts.choose(operator, mode.call, args, kwargs, is_restarting=False)
    return start and _on_split(mode, operator, args, kwargs, start.lead(replicas.size), replicas)


def _split_copy(operand: torch.Tensor, lead: Lead, replicas: Replicas) -> Any:
    plain = tensor.read(operand) if type(operand) is SplitTensor else operand
    return _on_split(None, operator_of(_CLONE), [plain], {}, Lead("self", lead.rows), replicas)


def _repeat_draw(mode: SplitMode, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """If a checkpoint is repeating a draw that the processes have made apart, has them make it in the same way."""
    if not autograd.is_in_backward():
        return None
    draws, replicas = mode.repeated_draws()
    if (
        not draws
        or replicas is None
        or (lead := randomness.repeated(draws, operator.named(args, kwargs), replicas)) is None
    ):
        return None
    with LOCK:
        operand = operator.named(args, kwargs)[lead.name]
        is_as_then = tensor.is_split(operand) and tensor.placement_of(operand) == lead.rows
        new = {
            id(each): tensor.alias(each) for _, each in operator.tensors(args, kwargs) if tensor.has_become_whole(each)
        }
        new[id(operand)] = split = operand if is_as_then else _split_copy(operand, lead, replicas)
        result = _on_split(mode, operator, *whole.replaced(args, kwargs, new), lead, replicas, Draw.APART)
        return operand.copy_(split) if operator.schema.written and not is_as_then else result


def _without_plan(mode: SplitMode | None, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has no plans, or has an operand whose storage has changed since its wrapper was made."""
    wrappers = [(name, each) for name, each in operator.tensors(args, kwargs) if type(each) is SplitTensor]
    for _, each in wrappers:
        if tensor.is_one_row(each):  # `unread_view` has put this off
            memory = each._ferry_storage
            note_whole(mode, report.NEEDS_ROWS.format("select"), [tensor.wrap(memory, memory.form)], memory.replicas)
            tensor.make_whole(each)
    if operator.name in ("zero_", "_foreach_zero_"):
        for _, each in wrappers:
            storage.replace_if_lost(each._ferry_storage, each._ferry_form)
    elif operator.name == "detach" and args[0]._ferry_storage.is_lost():
        return tensor.wrap(args[0]._ferry_storage, args[0]._ferry_form)
    if operator.has_plans:
        for _, each in wrappers:
            storage.settle(each._ferry_storage)
        aliases = {id(each): tensor.alias(each) for _, each in wrappers if tensor.has_become_whole(each)}
        is_written = any(name in operator.schema.written and id(each) in aliases for name, each in wrappers)
        has_changed = sum(tensor.note_replication(each) for _, each in wrappers) or aliases
        if has_changed and not is_written and any(tensor.is_split(each) for _, each in wrappers):
            if operator.has_views and (result := views.view(operator, args, kwargs)) is not None:
                return result
            return _on_split(mode, operator, *whole.replaced(args, kwargs, aliases))
    return _on_whole(mode, operator, args, kwargs)


def _on_whole(mode: SplitMode | None, operator: Operator, args: Any, kwargs: Any, *, may_start: bool = True) -> Any:
    if (result := _decomposed(mode, operator, args, kwargs)) is not NotImplemented:
        return result
    plain = operator_of(operator.functional() or operator.overload) if operator.overload else operator
    if may_start and operator.rule is None and plain is not operator:
        result = variants.through_plain_form(operator, plain, args, kwargs, _run_for(mode, None))
        if result is not NotImplemented:
            return result
    if mode is not None and mode.call is not None and operator.name in ("unbind", "select"):
        mode.call.has_unbound |= type(args[0]._ferry_storage.layout) is placement.Chunks
    if (result := views.unread_view(operator, args, kwargs)) is not None:
        return result
    reason = (report.NEEDS_ROWS if plain.has_plans else report.HAS_NO_RULE).format(operator.name)
    has_rows = any(type(tensor.placement_of(each)) is placement.Rows for _, each in operator.tensors(args, kwargs))
    try:
        operands = whole.WholeOperands(operator, args, kwargs)
        if may_start and operator.may_start and not operator.schema.written:
            result = _on_plain(mode, operator, operands.args, operands.kwargs, is_restarting=bool(operands.gathered))
        else:
            result = operator.call(*operands.args, **operands.kwargs)
    except torch.OutOfMemoryError as error:
        if has_rows:
            failures.add_note(error, f"The whole batch was to be on one device, because {report.Place.here(reason)}")
        raise
    if operands.gathered and not any(map(tensor.is_split, result if type(result) in (list, tuple) else [result])):
        note_whole(mode, reason, operands.gathered, operands.replicas)
    return operands.result_for(result)


def _decomposed(mode: SplitMode | None, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a composite operator by its parts, which have the rules. In inference mode, `linear` arrives undivided."""
    first = next((each for _, each in operator.tensors(args, kwargs)), None) if operator.is_composite else None
    if first is None or (composite := operator.composite(first.device.type)) is None:
        return NotImplemented
    return composite(*args, **kwargs) if mode is None else dispatch.call_under(mode, composite, args, kwargs)


def _on_plain(
    mode: SplitMode | None, operator: Operator, args: Any, kwargs: Any, *, is_restarting: bool = False
) -> Any:
    """Runs an operator that has no split operand, unless it is one that starts a split."""
    if mode is None:
        return operator.call(*args, **kwargs)
    if operator.name in starts.NOTED:
        result = operator.call(*args, **kwargs)
        if mode.call is not None:
            starts.note(operator, mode.call, args[0], result)
        return result
    if starts.has_nested(operator, args, kwargs):
        note_whole(mode, report.IS_NESTED.format(operator.name), (each for each in args if torch.is_tensor(each)), None)
        return operator.call(*args, **kwargs)
    if operator.is_composite and (result := _decomposed(mode, operator, args, kwargs)) is not NotImplemented:
        return result
    if (call := mode.current_call()) is not None:
        start = starts.choose(operator, call, args, kwargs, is_restarting=is_restarting)
        if not operator.has_plans and not is_restarting:
            unsplit = starts.unsplit(operator, call, args, kwargs)
            note_whole(mode, report.HAS_NO_RULE.format(operator.name), unsplit, None)
    elif mode.from_split and (call := calls.latest(mode.replicas)) is not None:
        start = starts.after_a_sum(operator, call, args)
    if call is not None and start is not None:
        with LOCK:
            if (replicas := call.replicas_for_a_start(operator.named(args, kwargs)[start.name].device)) is not None:
                return _on_split(mode, operator, args, kwargs, start.lead(replicas.size), replicas)
    if call is not None and operator.is_heavy and call.cost is None:
        shapes = [each.shape for _, each in operator.tensors(args, kwargs)]
        call.settings.report.add_whole(report.HAS_NO_BATCH.format(operator.name), costs.work_of(operator.name, shapes))
    return operator.call(*args, **kwargs)
