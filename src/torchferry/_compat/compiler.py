"""The insides of `torch.compile`, as `parallel` needs them. Nothing here imports the compiler unasked."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from torchferry._compat import import_hooks

T = TypeVar("T")

_torch: Any = torch
_C: Any = torch._C
_frames = _C._dynamo.eval_frame
#: Whether the compiler can be told to go on under a dispatch mode. Otherwise the code under ours runs eagerly.
WORKS_UNDER_MODES = hasattr(_torch.utils._python_dispatch, "any_torch_dispatch_mode_on_stack")
_OUTPUT_CODE, _BUILDER = "torch._inductor.output_code", "torch._dynamo.variables.builder"
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
_NO_KEYS = _USUAL_KEYS - _USUAL_KEYS
_MOST_VARIANTS = 64


class AtenGraph(NamedTuple):
    """A forward or backward graph, after autograd and the decompositions, as inductor would get it."""

    module: torch.fx.GraphModule
    #: The positions of the inputs that are parameters or buffers.
    weights: Sequence[int]
    is_backward: bool
    #: Inductor's settings.
    options: dict[str, Any]


#: Returns a function that runs the graph on a list of inputs, or None to leave the graph to inductor.
GraphCompiler = Callable[[AtenGraph], Callable[[list[Any]], Any] | None]


def skip_frame(function: Callable[..., T]) -> Callable[..., T]:
    """Has the compiler go past a function's own frame, to those that it calls. It may still inline the function."""
    if hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        _frames.skip_code(function.__code__)
    return function


@skip_frame
def paused(function: Callable[..., T], inner: Callable[..., Any], *args: Any) -> T:
    """Calls `function(inner, *args)` out of the compiler's sight. The compiler goes on in the calls of `inner`."""
    if (callback := _frames.set_eval_frame(None)) is None:
        return function(inner, *args)
    try:
        return function(functools.partial(_resumed, callback, inner), *args)
    finally:
        _frames.set_eval_frame(callback)


def is_compiled_already(module: torch.nn.Module, inner: Callable[..., Any]) -> bool:
    """Whether the user's script compiles this call of `module` itself. `inner` is the call as `paused` passes it on."""
    is_plain_call = isinstance(inner, functools.partial) and inner.func is not _resumed
    return not is_plain_call or module._compiled_call_impl is not None


def _resumed(callback: object, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    try:
        _frames.set_eval_frame(callback)
        return function(*args, **kwargs)
    finally:
        _frames.set_eval_frame(None)


def around_inductor(wrapper: Callable[..., Any]) -> None:
    """Has `torch.compile` call `wrapper(compile, graph, inputs)` for each graph that it has captured.

    `compile()` does what torch does, and `compile(compiler)` gives the graphs to a `GraphCompiler` at the end.
    """
    usual = _torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(usual)
    def call(self: Any, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        def compile(compiler: GraphCompiler | None = None) -> Any:
            if compiler is None:
                return usual(self, graph, inputs, **kwargs)
            return _compile_with(compiler, graph, inputs, self.config | (kwargs.get("config_patches") or {}))

        return wrapper(compile, graph, inputs)

    _torch._TorchCompileInductorWrapper.__call__ = call


def _compile_with(compiler: GraphCompiler, graph: Any, inputs: Any, options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_inner(module: Any, examples: Any, **kwargs: Any) -> Any:
        is_backward, settings = bool(kwargs.get("is_backward")), _torch._inductor.config.get_config_copy()
        plain = {name: value for name, value in settings.items() if type(value) in (bool, int, float, str)}
        weights = () if is_backward else kwargs.get("static_input_idxs") or ()
        if (run := compiler(AtenGraph(module, weights, is_backward, plain))) is None:
            return compile_fx_inner(module, examples, **kwargs)
        (boxed := functools.partial(run)).__dict__["_boxed_call"] = True
        return boxed

    # A CUDA graph cannot hold the collectives, and this cache would answer with a graph for one device.
    with _torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(graph, inputs, compile_inner, options | {"triton.cudagraphs": False, "freezing": False})


def guard(condition: Callable[[], object]) -> None:
    """Has the code that is being compiled serve only while `condition()` is what it is now."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, _: object) -> None:
        add_lambda_guard, text = builder.guard_manager.root.add_lambda_guard, [f"{condition.__name__}() == {now}"]
        stack = [None] if "arg2" in add_lambda_guard.__doc__ else []  # newer releases take a third argument
        add_lambda_guard(lambda _: condition() == now, text, *stack)

    now = condition()
    if _torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(add))


def around_generated_code(wrapper: Callable[[Callable[[list[Any]], Any], list[Any]], Any]) -> None:
    """Has each graph that inductor has compiled, now or later, be run by `wrapper(run, inputs)`."""

    def patch(name: str) -> None:
        usual = (cls := sys.modules[name].CompiledFxGraph).__call__
        cls.__call__ = lambda self, inputs: wrapper(functools.partial(usual, self), inputs)

    import_hooks.watch([_OUTPUT_CODE], patch)


def trace_as_plain(cls: type[torch.Tensor]) -> None:
    """Has the compiler take instances of a subclass for plain tensors. It still guards on their type."""

    def patch(name: str) -> None:
        builder: Any = sys.modules[name]
        usual_type, usual_wrap = builder.infer_subclass_type, builder.VariableBuilder._wrap
        builder.infer_subclass_type = lambda value: None if type(value) is cls else usual_type(value)
        builder.VariableBuilder._wrap = lambda self, value: (
            self.wrap_tensor(value) if type(value) is cls else usual_wrap(self, value)
        )

    if WORKS_UNDER_MODES:
        import_hooks.watch([_BUILDER], patch)


def is_at_work() -> bool:
    """Whether this thread is compiling."""
    return _BUILDER in sys.modules and _torch._guards.CompileContext.try_get() is not None


def forget_compiled_code() -> None:
    if _OUTPUT_CODE in sys.modules:
        torch.compiler.reset()


def original(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module that `torch.compile` has wrapped, or None if `module` is no such wrapper."""
    # The table of a TorchScript module is no dictionary, and has no `get`.
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


@skip_frame
def is_empty(module: torch.nn.Module) -> bool:
    """Whether a module has neither parameters nor submodules, as a loss has. `parameters()` takes ten times as long."""
    return not (module._parameters or module._modules)


def outermost_module(graph: torch.fx.GraphModule) -> str | None:
    """Returns the class name of the first module whose call the compiler has traced into this graph."""
    stacks = (each.meta.get("nn_module_stack") for each in graph.graph.nodes)
    return next((cls.__name__ for stack in stacks if stack for _, cls in stack.values()), None)


def is_of_a_module(value: torch.Tensor) -> bool:
    """Whether the compiler has found an input among a module's parameters and buffers."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def operator_named(name: str) -> Any:
    """Returns the operator for a name such as "prims.fma.default". Inductor's own operators are included."""
    import torch._inductor.inductor_prims

    return functools.reduce(getattr, name.split("."), torch.ops)


def compiled(function: Callable[..., Any], options: Mapping[str, Any], *, may_vary: bool) -> Callable[..., Any]:
    """Compiles, with inductor, a function that calls only operators. The result raises rather than run eagerly."""
    from torch._inductor.compile_fx import compile_fx

    backend = functools.partial(compile_fx, config_patches=dict(options))
    inner = torch.compile(function, backend=backend, fullgraph=True, dynamic=None if may_vary else False)

    def call(*args: Any) -> Any:
        with _as_in_a_script():
            return inner(*args)

    return call


@contextlib.contextmanager
def _as_in_a_script() -> Iterator[None]:
    """Switches autograd's and the modes' dispatch keys on again.

    A replica runs without them, but tracing needs them.
    """
    is_below = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
    keys = _C._ForceDispatchKeyGuard(_USUAL_KEYS, _NO_KEYS) if is_below else contextlib.nullcontext()
    with torch.no_grad(), keys, _C._DisableAutocast(), _torch._dynamo.config.patch(cache_size_limit=_MOST_VARIANTS):
        yield


def expression_of(value: object) -> Any:
    """Returns a symbolic size as a SymPy expression, or None for a constant size and for any other value."""
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return value.node.expr if is_symbolic and value.node.expr.free_symbols else None  # type: ignore[attr-defined]


def depends_on_data(value: object) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(value))  # type: ignore[arg-type, unused-ignore]
