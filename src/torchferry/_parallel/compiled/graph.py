"""A graph from the compiler, as a list of operators on numbered values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import compiler, dispatch
from torchferry._parallel import dispatcher, randomness
from torchferry._parallel.operation import Operator
from torchferry._parallel.placement import Geometry

aten = torch.ops.aten
#: A process can take these views of its own rows, whatever their strides are. The `RESHAPES` are given a new shape.
RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "expand")
_OTHER_VIEWS = ("alias", "detach", "permute", "t", "transpose", "unsqueeze", "select", "slice", "unbind", "split")
_INT64 = torch.iinfo(torch.int64)


class Unsupported(Exception):
    """The graph has to run on one device. The argument names the operator that is the reason."""


class TensorRef(NamedTuple):
    """Among a node's arguments, it stands for the tensor with this number."""

    number: int


class Symbolic(NamedTuple):
    """Among a node's arguments or a tensor's sizes, it stands for a number that depends on the inputs' sizes."""

    expression: Any
    kind: type


class GraphNode(NamedTuple):
    target: Any
    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    #: The numbers of its tensor operands, in order, and of its results. None for a result that nothing uses.
    operands: list[int]
    results: list[int | None]
    returns_list: bool
    #: Whether the node can be part of a segment.
    is_fusible: bool

    @property
    def used_results(self) -> list[int]:
        return [each for each in self.results if each is not None]

    def arguments(self, fill: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        return filled(self.args, fill), {name: filled(each, fill) for name, each in self.kwargs.items()}


def filled(value: Any, fill: Callable[[Any], Any]) -> Any:
    """Returns an argument with `fill(each)` in place of each value in it that is not a list."""
    return [filled(each, fill) for each in value] if isinstance(value, list) else fill(value)


def leaves(value: Any) -> Iterator[Any]:
    yield from (leaf for each in value for leaf in leaves(each)) if isinstance(value, list) else [value]


def refs_in(value: list[Any]) -> list[int]:
    return [each.number for each in leaves(value) if type(each) is TensorRef]


class Graph:
    def __init__(self, source: compiler.AtenGraph) -> None:
        self.is_backward, self.options = source.is_backward, source.options
        #: The geometry and the device that the compiler expects of each tensor.
        self.tensors: list[tuple[Geometry, torch.device]] = []
        self.constants: dict[int, torch.Tensor] = {}
        self.nodes: list[GraphNode] = []
        #: The writes to inputs, such as running statistics, which come after all the other nodes.
        self.writes: list[GraphNode] = []
        self.inputs: list[Any] = []
        self._values: dict[torch.fx.Node, Any] = {}
        for node in source.module.graph.nodes:
            self._add(node, source.module)
        del self._values
        self.weights = set(refs_in([self.inputs[at] for at in source.weights])) | set(self.constants)
        #: The position of the node that makes each tensor, and those of the nodes that use it.
        self.makers = {
            number: at for at, node in enumerate(self.nodes) for number in node.results if number is not None
        }
        self.users: list[list[int]] = [[] for _ in self.tensors]
        for at, node in enumerate(self.nodes):
            for number in node.operands:
                self.users[number].append(at)
        #: The tensors that are needed at the end.
        self.results = list(dict.fromkeys(refs_in([self.outputs, *(node.args for node in self.writes)])))
        self.symbols = dict(self._symbols())
        self.device, *others = {device for _, device in self.tensors if device.type != "cpu"} or [torch.device("cpu")]
        if others:
            raise Unsupported("to")

    def _add(self, node: torch.fx.Node, module: torch.nn.Module) -> None:
        found = node.meta.get("val")
        if node.op == "output":
            self.outputs = self._argument(node.args[0])
        elif node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(module)
            self._values[node] = ref = self._new(constant, node) if torch.is_tensor(constant) else None
            self.constants |= {ref.number: constant} if ref else {}
        elif node.op == "placeholder":
            self.inputs.append(self._values.setdefault(node, self._new(found, node)))
        elif node.target is operator.getitem and isinstance(node.args[0], torch.fx.Node):
            self._values[node] = self._values[node.args[0]][node.args[1]]
        elif isinstance(found, (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)):
            self._values[node] = self._new(found, node)
        elif dispatch.is_overload(node.target):
            self._add_operator(node, found)
        else:
            raise Unsupported(getattr(node.target, "__name__", node.name))

    def _add_operator(self, node: Any, found: Any) -> None:
        target, args = node.target, self._argument(node.args)
        kwargs = {name: self._argument(each) for name, each in node.kwargs.items()}
        if target.name() == "prims::convert_element_type":
            target, args, kwargs = compiler.operator_named("aten._to_copy.default"), args[:1], {"dtype": args[1]}
        elif target.name() == "prims::inductor_seeds":  # this is what inductor makes of it
            target, kwargs = aten.randint.low, {"dtype": torch.int64, "device": args[1]}
            args = [_INT64.min, _INT64.max, args[:1]]
        known, returns_list = dispatcher.operator_of(target), isinstance(found, (list, tuple))
        is_prim = known.name.startswith("prims::")
        if (known.draws and is_prim) or (known.schema.written and known.name != "copy_"):
            raise Unsupported(known.name)
        if not known.schema.written and self.writes:
            raise Unsupported("copy_")
        values = [self._new(each, node) for each in (found if returns_list else [found])]
        self._values[node] = values if returns_list else values[0]
        used = {user.args[1] % len(values) for user in node.users} if returns_list else {0}
        results = [each.number if type(each) is TensorRef and at in used else None for at, each in enumerate(values)]
        is_fusible = (known.is_builtin or is_prim) and any(each is not None for each in results)
        is_fusible &= not known.draws or randomness.draws_nothing(known.named(args, kwargs))
        is_fusible &= not known.is_view or known.name in (*RESHAPES, *_OTHER_VIEWS, "split_with_sizes")
        is_fusible &= not known.name.startswith("as_strided")
        operands = refs_in([args, list(kwargs.values())])
        made = GraphNode(target, known, args, kwargs, operands, results, returns_list, is_fusible)
        if known.schema.written:
            self._values[node] = args[0]
            self.writes.append(made)
        else:
            self.nodes.append(made)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._argument(each) for each in value]
        return self._values[value] if isinstance(value, torch.fx.Node) else value

    def _new(self, value: Any, node: torch.fx.Node) -> Any:
        is_number = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, type(None)))
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
        if not (is_number or is_dense) or (value is not None and compiler.depends_on_data(value)):
            raise Unsupported(getattr(node.target, "__name__", node.name))
        if is_number:
            return _number(value)
        shape, stride = (tuple(map(_number, each)) for each in (value.shape, value.stride()))
        self.tensors.append((Geometry(shape, stride, _number(value.storage_offset()), value.dtype), value.device))
        return TensorRef(len(self.tensors) - 1)

    def _symbols(self) -> Iterator[tuple[Any, Callable[[Sequence[Any]], Any]]]:
        """Yields each symbol, with a function that finds its value among the inputs."""
        for at, each in enumerate(self.inputs):
            if type(each) is Symbolic and each.expression.is_Symbol:
                yield each.expression, operator.itemgetter(at)
            shape: Any = self.tensors[each.number][0].shape if type(each) is TensorRef else ()
            for dim, size in enumerate(shape):
                if type(size) is Symbolic and size.expression.is_Symbol:
                    yield size.expression, lambda inputs, at=at, dim=dim: inputs[at].shape[dim]  # type: ignore[misc, unused-ignore]

    def base_of(self, number: int) -> int:
        while number in self.makers and (node := self.nodes[self.makers[number]]).operator.is_view:
            number = node.operands[0]
        return number


def _number(value: Any) -> Any:
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    if kind is None:
        return value
    expression = compiler.expression_of(value)
    return kind(value) if expression is None else Symbolic(expression, kind)


class Sizes:
    """The values of a graph's symbols in one call."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self._bound = {symbol: find(inputs) for symbol, find in graph.symbols.items()}
        self._known: dict[Any, Any] = {}
        self.key = tuple(self._bound.values())

    def of(self, value: Any) -> Any:
        """Returns the value of a `Symbolic` in this call. Anything else is returned as it is."""
        if type(value) is not Symbolic:
            return value
        if value not in self._known:
            self._known[value] = value.kind(value.expression.subs(self._bound))
        return self._known[value]

    def geometry(self, symbolic: Geometry) -> Geometry:
        shape, stride, offset, dtype = symbolic
        return Geometry(tuple(map(self.of, shape)), tuple(map(self.of, stride)), self.of(offset), dtype)
