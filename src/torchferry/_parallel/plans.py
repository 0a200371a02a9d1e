"""Turns a rule's recipe into a plan, and runs plans. The caller computes its part, and the replicas theirs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._graph import writes
from torchferry._parallel import copies, costs, placement, protocol, randomness, reductions, tensor
from torchferry._parallel.operation import CALLERS, SAME, TERM, WORKSPACE, Lead, Operation, Recipe, Rule, Share, Steps
from torchferry._parallel.placement import Form, Geometry, Layout, Partial, Placement, Private, Replicated, Rows
from torchferry._parallel.program import ByRank, KernelCall, Operand, OperandSlot, Output, Program, portable
from torchferry._parallel.replicas import Replicas
from torchferry._parallel.storage import Lost, SplitStorage
from torchferry._parallel.tensor import SplitTensor
from torchferry._parallel.totals import Totals

_TOTALS = _context.process.state(Totals)
_INTERRUPTED = Lost(
    RuntimeError("This tensor is lost. An interrupt came while only some of its rows had been changed.")
)


class Declined(Exception):
    """A plan cannot do what one device would. That shows the first time that it runs, before a replica has begun."""


class Move(NamedTuple):
    """Before the operator can run, these operands must be added up, and those made whole."""

    summed: list[int]
    gathered: list[int]
    #: Whether every process needs them, or only the caller.
    to_all: bool = True


def plan_for(op: Operation, replicas: Replicas) -> Move | Steps | Compute | None:
    """Works out how to run an operator. Returns None if it must have whole tensors."""
    written = op.operator.schema.written
    others = [at for at, (_, each) in enumerate(op.tensors) if _group_of(each) not in (None, replicas.number)]
    if others:
        return None if written else Move([], others, to_all=False)
    if not isinstance(recipe := recipe_for(op, op.operator.rule, replicas), Recipe):
        return recipe
    assert recipe.processes <= replicas.size, "Some rows would be left out."
    for (name, _), found, wanted in zip(op.tensors, op.placements, recipe.wanted, strict=True):
        is_own = _is_as_wanted(found, wanted, recipe.processes)
        if name in written and not is_own and not (isinstance(found, Partial) and wanted is None):
            return None
    return move_for(op, recipe) or Compute(op, recipe, replicas)


def recipe_for(op: Operation, rule: Rule | None, replicas: Replicas) -> Recipe | Steps | None:
    """Asks the rule. If that fails on arguments that torch would refuse, whole tensors then give torch's own error."""
    if rule is None or op.operator.composite(replicas.device.type) is not None:
        return None
    try:
        recipe = (rule(op) if op.has_rows() else reductions.without_rows(op)) if _stays_on(replicas, op) else None
        return randomness.with_draws(op, recipe) if op.operator.draws and isinstance(recipe, Recipe) else recipe
    except (ArithmeticError, LookupError, RuntimeError, ValueError):
        return None


def move_for(op: Operation, recipe: Recipe) -> Move | None:
    """Returns what has to be moved first, or None if each process has what the recipe wants, or can be sent it."""
    move = Move([], [], recipe.processes > 1)
    for at, (found, wanted) in enumerate(zip(op.placements, recipe.wanted, strict=True)):
        has_enough = isinstance(found, Replicated) and (wanted is TERM or found.processes >= recipe.processes)
        if not (found is None or has_enough or _is_as_wanted(found, wanted, recipe.processes)):
            (move.summed if isinstance(found, Partial) else move.gathered).append(at)
    return move if move.summed or move.gathered else None


def _group_of(operand: torch.Tensor) -> int | None:
    return operand._ferry_form.group if type(operand) is SplitTensor else None


def _is_as_wanted(found: Placement | None, wanted: Share, processes: int) -> bool:
    if isinstance(found, Partial):
        return wanted is TERM and found.processes == processes
    if isinstance(found, Replicated):
        return wanted is None and found.processes == processes
    return wanted is WORKSPACE if isinstance(found, Private) else found is not None and found == wanted


def _stays_on(replicas: Replicas, op: Operation) -> bool:
    """Whether the operands and the results are ordinary tensors on the caller's device, or operands on the host."""
    device, own = op["device"], replicas.device
    if op["pin_memory"] or op["layout"] not in (None, torch.strided):
        return False
    if (
        device is not None
        and device != own
        and (device.type != own.type or torch.empty(0, device=device).device != own)
    ):
        return False
    may_be_on_host = not op.operator.schema.written or op[op.operator.schema.written[0]].device == own
    return all(
        each.layout is torch.strided
        and not each.is_quantized
        and (each.device == own or (each.is_cpu and may_be_on_host))
        for _, each in op.tensors
    )


class Compute:
    """Each process runs one kernel on its parts.

    The first time, the caller goes ahead alone, and learns the results' strides from its own. From then on the replicas
    get the instruction before the caller begins.
    """

    def __init__(self, op: Operation, recipe: Recipe, replicas: Replicas) -> None:
        self._recipe, self._draws = recipe, op.operator.draws
        if self._draws:
            #: The operand whose rows the others follow.
            self.lead = Lead(op.lead()[0], op.lead()[2])
        theirs, own = [], []
        #: The positions of the split operands, and those of the whole ones with what the replicas need of each.
        self._split: list[int] = []
        self._whole: list[tuple[int, copies.Needed]] = []
        for at, ((_, each), share) in enumerate(zip(op.tensors, recipe.wanted, strict=True)):
            wanted: Any = Partial(recipe.processes, each.dtype, each.dtype) if share is TERM else share
            if type(each) is SplitTensor:
                form = each._ferry_form
                theirs.append(Operand.of(form, None if share is WORKSPACE else wanted))
                own.append(theirs[-1])
                self._split.append(at)
            elif share is CALLERS or recipe.processes == 1:
                theirs.append(Operand(Geometry.of(each), None, None, is_base=True))
                own.append(theirs[-1])
            else:
                needed = copies.Needed.of(each, share if isinstance(share, Rows) else None, replicas)
                theirs.append(Operand(needed.geometry, needed.kind.chunks, wanted))
                own.append(Operand(needed.geometry, None, wanted, is_base=True))
                if share is not TERM:
                    self._whole.append((at, needed))
        names = [name for name, _ in op.tensors]
        written = names.index("self") if op.operator.schema.written else None
        args, kwargs = _arguments(op, recipe)
        self._step = KernelCall(
            op.operator.kernel,
            args,
            kwargs,
            theirs,
            recipe.processes,
            torch.get_default_dtype(),
            recipe.through,
            written,
            is_users=recipe.repeats_last and WORKSPACE not in recipe.wanted,
        )
        self._program = Program(self._step._replace(operands=own), 0, replicas.device)
        self._work, self._is_long = work_of(op), False
        #: Whether the replicas only keep track of it, since none of its operands has rows.
        self.is_in_caller = recipe.processes == 1
        self._written, self._marks = written, replicas.device.type != "cpu"
        #: These are known after the first run: its instruction, the forms of its outputs, and its empty results.
        self._instruction = [protocol.NOTHING] * (2 + len(theirs))
        self._forms: list[Form] = []
        self._empty: list[tuple[int, list[int]]] = []

    @property
    def has_run(self) -> bool:
        return bool(self._instruction[0])

    def run(self, replicas: Replicas, operands: list[Any], generator: protocol.SetGenerator | None = None) -> Any:
        """Runs the kernel in all processes. In this hot path, a comprehension would cost as much as a small kernel."""
        stored, instruction, program = operands.copy(), self._instruction.copy(), self._program
        for at in self._split:
            memory = operands[at]._ferry_storage
            stored[at], instruction[at + 2] = memory.local, memory.number
        # The copies are held until the instruction is queued, or the replicas could be told to free one before that.
        held = []
        for at, needed in self._whole:
            held.append(copy := copies.current_copy(replicas, operands[at], needed))
            instruction[at + 2] = copy.number
        if (written := self._written) is not None:
            target = operands[written]._ferry_storage
            layout, target.layout = target.layout, _INTERRUPTED
        try:
            if is_first := not instruction[0]:
                result = self._run_first(replicas, stored, operands)
                instruction[0] = self._instruction[0]
            outputs = []
            for form in self._forms:
                outputs.append(SplitStorage(replicas, form))
            if outputs:
                instruction[1] = outputs[0].number
            if generator is not None:
                replicas.queue.append(generator)
            replicas.submit(instruction, self._work)
            if not self.is_in_caller:
                _TOTALS.shared_work += self._work
            if self._is_long:
                replicas.flush()
            if not is_first:
                began = perf_counter()
                result = program.run(stored)
                _TOTALS.computing += perf_counter() - began
        except Exception as error:
            if type(error) is not Declined:
                replicas.queue.append(protocol.Forgive())
            if written is not None:
                target.layout = layout
            raise
        for at, _ in self._whole if self._marks else ():
            writes.after_reading(operands[at])
        if written is not None:
            target.layout = layout
            return operands[written]
        if program.stride is not None and result.stride() == program.stride:
            (memory := outputs[0]).local = result
            return tensor.wrap(memory, memory.form)
        return self._wrapped(result, outputs)

    def _wrapped(self, result: Any, outputs: list[SplitStorage]) -> Any:
        is_list = type(result) in (tuple, list)
        results = list(result) if is_list else [result]
        for output, memory, part in zip(self._step.outputs, outputs, self._program.to_store(result), strict=True):
            memory.local = part
            results[output.position] = tensor.wrap(memory, memory.form)
        for position, shape in self._empty:
            results[position] = results[position].new_empty(shape)
        if (at := self._recipe.listed_from) is not None:
            results[at:] = [results[at:]]
        return type(result)(results) if is_list else results[0]

    def _run_first(self, replicas: Replicas, stored: list[Any], operands: list[Any]) -> Any:
        try:
            with _TOTALS.timing("computing"):
                result = self._program.run(stored.copy())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whole tensors give the error of one device, with its sizes
            raise Declined from error
        if self._step.written is None:
            sample = self._with_two_rows(operands, replicas)
            self._learn(replicas, result, result if sample is None else sample)
        self._announce(replicas)
        return result

    def define(self, replicas: Replicas, outputs: list[Output], forms: list[Form], work: int) -> None:
        """Declares the results of a long kernel, so that the replicas begin it at once, even the first time."""
        self._step, self._forms, self._work = self._step._replace(outputs=outputs), forms, work
        self._is_long = True
        self._announce(replicas)

    def _announce(self, replicas: Replicas) -> None:
        self._program.expect(self._step.outputs)
        replicas.queue.append(protocol.Define(number := replicas.number_for(self), self._step))
        self._instruction[0] = number

    def _with_two_rows(self, operands: list[Any], replicas: Replicas) -> Any:
        """Returns the kernel's result for two rows of zeros, if the caller has only one row, and otherwise None.

        The strides of a result with a single row do not show where the batch's dimension lies among the others.
        """
        step, pairs = self._step, list(zip(operands, self._recipe.wanted, strict=True))
        if not any(
            isinstance(share, Rows) and share.counts[0] == 1 and not each.is_contiguous() for each, share in pairs
        ):
            return None
        has_sizes = any(type(each) is ByRank for each in (*step.args, *step.kwargs.values()))
        if has_sizes or self._draws or self._recipe.repeats_last or WORKSPACE in self._recipe.wanted:
            return None
        samples = []
        for each, share in pairs:
            shape = list(each.shape)
            if isinstance(share, Rows):
                shape[share.dim] = 2 * share.outer * share.counts[0]
            packed = Geometry(tuple(shape), each.stride(), 0, each.dtype).packed()
            samples.append(placement.view_of(torch.zeros(packed.nbytes, dtype=torch.uint8, device=each.device), packed))
        as_given = [Operand(each.geometry, None, None, is_base=True) for each in step.operands]
        try:
            return Program(step._replace(operands=as_given), 0, replicas.device).run(samples)
        except Exception:  # the kernel refuses zeros
            return None

    def _learn(self, replicas: Replicas, result: Any, sample: Any) -> None:
        recipe, outputs, self._forms, self._empty = self._recipe, [], [], []
        results = list(result) if type(result) in (tuple, list) else [result]
        samples = list(sample) if type(sample) in (tuple, list) else [sample]
        shares: Any = recipe.outputs if type(recipe.outputs) is list else [recipe.outputs] * len(results)
        shares = [*shares, *shares[-1:] * len(results)] if recipe.repeats_last else shares
        for position, (part, like, share) in enumerate(zip(results, samples, shares, strict=False)):
            if share is None or not isinstance(part, torch.Tensor):
                continue
            # A kernel returns such a placeholder in place of a result that it has not computed.
            is_placeholder = part.shape == (0,) or (position > 0 and not part.dim() and isinstance(share, Rows))
            if is_placeholder and part is not result and share is not WORKSPACE:
                continue
            if isinstance(share, Rows) and part.shape[share.dim : share.dim + 1] != (share.outer * share.counts[0],):
                raise Declined
            if part.layout is not torch.strided or part.is_conj() or part.is_neg():
                raise Declined
            if part.numel() or share is WORKSPACE:
                geometry, layout = _whole_of(like, share, recipe)
                outputs.append(Output(position, geometry, layout))
                self._forms.append(placement.form_of(geometry, layout, geometry, part.device, replicas.number))
            elif part is result:
                raise Declined
            else:
                whole = placement.whole_geometry(part, share) if isinstance(share, Rows) else part
                self._empty.append((position, list(whole.shape)))
        self._step = self._step._replace(outputs=outputs)
        self._work += sum(math.prod(each.geometry.shape) for each in outputs)


def _whole_of(part: torch.Tensor, share: Share, recipe: Recipe) -> tuple[Geometry, Layout]:
    geometry = Geometry.of(part)
    if share is WORKSPACE:
        assert recipe.rows is not None
        return geometry, Private(recipe.rows)
    if isinstance(share, Rows):
        geometry = placement.whole_geometry(part, share)
        if recipe.dtype is not None and part.is_floating_point():
            geometry = geometry._replace(dtype=recipe.dtype)
        chunks = placement.chunks_for(geometry, share)
        assert chunks is not None
        return geometry, chunks
    if geometry.is_broadcast():
        geometry = Geometry.of(part.contiguous())
    geometry = geometry._replace(offset=0) if geometry.is_packed() else geometry.packed()
    if share is SAME:
        return geometry, Replicated(recipe.processes)
    dtype = recipe.sum_dtype or part.dtype
    return geometry._replace(dtype=dtype), Partial(recipe.processes, dtype, recipe.precision or dtype)


def _arguments(op: Operation, recipe: Recipe) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments with the recipe's changes, and with a slot in place of each tensor."""
    positions = iter(range(len(op.tensors)))

    def slotted(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [slotted(each) for each in value]
        return OperandSlot(next(positions)) if isinstance(value, torch.Tensor) else portable(value)

    names: Sequence[str] = op.operator.schema.arguments[: len(op.args)]
    given = {name: slotted(value) for name, value in (*zip(names, op.args, strict=True), *op.kwargs.items())}
    given.update(recipe.changes)
    return [given.pop(name) for name in names], given


def work_of(op: Operation) -> int:
    return costs.work_of(op.name, [each.shape for _, each in op.tensors])
