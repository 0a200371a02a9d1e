"""One call of an operator on split tensors, as a rule sees it, and the recipe that a rule answers with.

A rule looks only at shapes, strides, dtypes, placements and plain arguments. It computes nothing. So its answer holds
for every later call of the same form, and is worked out once.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from torchferry._compat import dispatch
from torchferry._parallel import kernels, tensor
from torchferry._parallel.placement import Partial, Placement, Private, Rows
from torchferry._parallel.program import ByRank, Through


class ShareKind(enum.Enum):
    """What an operand or a result is to each process, where that is not its rows."""

    TERM = "a term of a sum over the processes"
    SAME = "all of it, which every process computes alike"
    WORKSPACE = "its own, which only its backward kernel reads"
    CALLERS = "an optional operand that only the caller's kernel gets"


TERM, SAME, WORKSPACE, CALLERS = ShareKind
#: For an operand, None means that each process needs all of it. For a result, None means that it does not depend on the
#: rows, so the caller's own result is returned.
Share = Rows | ShareKind | None


class Recipe(NamedTuple):
    """Each process runs the operator once, on its share of each operand."""

    processes: int
    #: The share of each of `Operation.tensors` that a process needs.
    wanted: list[Share]
    #: The share of each result that a process gets. A single share stands for all results.
    outputs: Sequence[Share] | Share
    #: The arguments that are replaced, by name, such as a size that differs by process.
    changes: Mapping[str, Any]
    through: Through | None = None
    #: If the kernel computes in a wider dtype than one device returns, the dtypes of its results and of its sums.
    dtype: torch.dtype | None = None
    sum_dtype: torch.dtype | None = None
    #: The sums' `Partial.precision`, if that is not their dtype.
    precision: torch.dtype | None = None
    #: The rows that a workspace belongs to.
    rows: Rows | None = None
    #: The results from this position on are returned as one list.
    listed_from: int | None = None
    #: Whether the last of `outputs` stands for all further results. Each of those must then be a tensor of that share.
    repeats_last: bool = False


class Steps(NamedTuple):
    """The operator takes several others, with a collective between them: `function(run, **arguments)`.

    `run(operator, *args)` dispatches an operator, or a function of `kernels`. With `lead=`, it splits that operand.
    """

    function: Callable[..., Any]


Run = Callable[..., Any]
#: A rule returns None if the operator would need other processes' rows.
Rule = Callable[["Operation"], Recipe | Steps | None]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}
#: A few rules depend on more than forms. Each has a function here, which gets the arguments by name at every call, and
#: whose result is part of the plan's key.
CONTEXTS: dict[str, Callable[[dict[str, Any]], Any]] = {}


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def add(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


#: These operators return views, though their schemas do not say so.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift")
#: These operators only change a tensor's shape and strides.
_RESTRIDING = ("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_")
#: Autograd calls these operators as it sets a `.grad`, or adds to one.
_ACCUMULATING = ("detach", "clone", "copy_", "add", "add_")


class Operator:
    """What is known of one of torch's operators, or of a function of `kernels`, whatever its arguments."""

    def __init__(self, call: Any) -> None:
        self.call, self.overload = call, None if inspect.isfunction(call) else call
        if self.overload is None:
            arguments = list(inspect.signature(call).parameters)
            self.schema, self.kernel = dispatch.Schema(f"kernels.{call.__name__}", arguments, {}, [], []), call
        else:
            self.schema, self.kernel, self.call = dispatch.schema_of(call), call.__name__, dispatch.native_call(call)
        self.name = name = self.schema.name
        tags = getattr(call, "tags", ())
        if name.startswith("_foreach") and self.schema.written == ["self"]:
            self.call = functools.partial(_with_new_versions, call)
        #: Only torch's own operators exist in the replicas, and only of those is it known what memory they read.
        self.is_builtin = "::" not in name
        self.is_view = self.is_builtin and (self.schema.viewed in (["self"], ["input"]) or name in _UNDECLARED_VIEWS)
        self.restrides, self.accumulates = name in _RESTRIDING, name in _ACCUMULATING
        #: Whether it needs only the shape, the strides and the dtype of its operand.
        self.reads_nothing = self.is_builtin and (name.startswith("new_") or name.endswith("_like"))
        self.draws = torch.Tag.nondeterministic_seeded in tags and "backward" not in name
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
        is_pointwise = torch.Tag.pointwise in tags and torch.Tag.data_dependent_output not in tags
        is_on_matrices = name.lstrip("_").startswith("linalg_") and "dim" not in self.schema.arguments
        kind = "pointwise" if is_pointwise else "matrices" if is_on_matrices else None
        #: The key of its rule in `RULES`. That is its own name, or else its kind.
        self.rule_name = name if name in RULES or kind is None else kind
        found = RULES.get(self.rule_name)
        self.rule = found if self.is_builtin and self.schema.written in ([], ["self"]) else None
        self.has_views = self.is_view or self.restrides
        self.has_plans = self.rule is not None or self.has_views
        self.context = CONTEXTS.get(name)
        self.is_composite = self.overload is not None and dispatch.is_composite(call)
        #: Whether a call without a split operand is worth a look, and whether it is a layer that is worth splitting.
        #: `dispatcher` sets both.
        self.may_start = self.is_heavy = False

    @functools.cache  # noqa: B019
    def composite(self, device_type: str) -> Callable[..., Any] | None:
        """Returns the code that runs it through other operators, if this kind of device has no kernel for it."""
        return dispatch.composite_kernel(self.overload, device_type) if self.is_composite else None

    @functools.cache  # noqa: B019
    def functional(self) -> Any:
        """Returns the operator of which this is the `out=`, in-place or `_copy` form, or None."""
        return dispatch.functional_form(self.overload) if self.overload is not None and self.is_builtin else None

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.schema.defaults | dict(zip(self.schema.arguments, args, strict=False)) | kwargs

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor among the arguments, with the name of its argument."""
        for name, value in (*zip(self.schema.arguments, args, strict=False), *kwargs.items()):
            for each in value if type(value) in (list, tuple) else (value,):
                if isinstance(each, torch.Tensor):
                    yield name, each


def _with_new_versions(call: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
    """Calls an in-place `_foreach` operator, and tells autograd of the writes.

    Such an operator leaves that to the operators that it calls, and below autograd none of those does it.
    """
    call(tensors, *args, **kwargs)
    torch.autograd.graph.increment_version(tensors)


class Lead(NamedTuple):
    """The operand whose rows the others are to follow."""

    name: str
    rows: Rows


class Operation:
    def __init__(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], lead: Lead | None, draw: Any, context: Any
    ) -> None:
        self.operator, self.name, self._lead = operator, operator.name, lead
        #: How `randomness` has chosen to draw, and what the operator's function in `CONTEXTS` has returned.
        self.draw, self.context = draw, context
        self.args, self.kwargs, self._given = args, kwargs, operator.named(args, kwargs)
        self.tensors = list(operator.tensors(args, kwargs))
        self.placements: list[Placement | None] = [tensor.placement_of(each) for _, each in self.tensors]

    def __getitem__(self, name: str) -> Any:
        return self._given.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def has_rows(self) -> bool:
        return self._lead is not None or any(type(each) in (Rows, Private) for each in self.placements)

    def lead(self) -> tuple[str, torch.Tensor, Rows]:
        """Returns the operand that leads: the chosen one, else the written one, else the costliest to move."""
        if self._lead is not None:
            name, rows = self._lead
            if self[name].shape[rows.dim] != rows.size:
                raise ValueError("A guess must not decide a value.")
            return name, self[name], rows
        pairs = zip(self.tensors, self.placements, strict=True)
        candidates = [(name, each, rows) for (name, each), rows in pairs if type(rows) is Rows]
        written = self.operator.schema.written
        return max(candidates, key=lambda c: (c[0] in written, c[1].is_floating_point(), c[1].numel()))

    def workspace(self) -> Rows | None:
        """Returns the rows of the forward pass that has made a workspace among the operands, if there is one."""
        return next((each.rows for each in self.placements if type(each) is Private), None)

    def recipe(
        self,
        rows: Rows | Partial | int,
        wanted: Callable[[str, torch.Tensor], Share],
        outputs: Sequence[Share] | Share,
        changes: Mapping[str, Any] = {},
        **more: Any,
    ) -> Recipe | None:
        """Returns a recipe for the processes that `rows` names, or None if an operand lacks the `wanted` rows."""
        shares = [wanted(name, each) for name, each in self.tensors]
        for (_, each), share in zip(self.tensors, shares, strict=True):
            if isinstance(share, Rows) and not (0 <= share.dim < each.dim() and each.shape[share.dim] == share.size):
                return None
        processes = rows if isinstance(rows, int) else rows.processes
        return Recipe(processes, shares, outputs, changes, rows=rows if isinstance(rows, Rows) else None, **more)

    def widened(self, recipe: Recipe | None, factors: Sequence[float] | None = None) -> Recipe | None:
        """Has 16-bit operands cast to float32, so that no term of a sum over rows is rounded, or overflows."""
        half = next((each.dtype for _, each in self.tensors if each.dtype in kernels.HALVES), None)
        if recipe is None or (half is None and factors is None):
            return recipe
        recipe = recipe._replace(through=functools.partial(kernels.adjusted, half is not None, factors))
        if half is None:
            return recipe
        weight = next((each for name, each in self.tensors if name in ("weight", "bias")), None)
        dtypes = [each.dtype for name, each in self.tensors if each.is_floating_point() and each.dim()]
        is_mixed_norm = "norm" in self.name
        dtype = half if is_mixed_norm else functools.reduce(torch.promote_types, dtypes, half)
        return recipe._replace(dtype=dtype, sum_dtype=weight.dtype if is_mixed_norm and weight is not None else dtype)


def as_list(result: Any) -> list[Any]:
    """Returns an operator's results, whether it has one or several."""
    return list(result) if isinstance(result, (list, tuple)) else [result]


def local_sizes(shape: Sequence[int], rows: Rows) -> ByRank:
    return ByRank(tuple(rows.local_shape(shape, rank) for rank in range(rows.processes)))


def broadcast_to(rows: Rows, dims: int) -> Callable[[str, torch.Tensor], Share]:
    """Returns a `wanted` function for operands that are broadcast to a tensor with these rows and dimensions."""

    def wanted(name: str, operand: torch.Tensor) -> Share:
        dim = rows.dim + operand.dim() - dims
        return None if dim < 0 or operand.shape[dim] == 1 else rows.at(dim)

    return wanted
