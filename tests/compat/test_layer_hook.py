import torch

from tests.support import alone
from torchferry._compat import layer_hook


@alone
def test_the_hook_sees_only_its_operators_and_only_while_it_is_on():
    seen, x = [], torch.ones(2, 2, requires_grad=True)

    def hook(kernel, args, kwargs):
        seen.append(layer_hook.is_called_by_python())
        return kernel(*args, **kwargs)

    layer_hook.install(["matmul.default"], hook)
    x @ x
    layer_hook.switch(is_on=True)
    with layer_hook.paused():
        x @ x
    assert (x + x).mm(x).tolist() == [[4, 4], [4, 4]] and seen == []
    assert (x @ x).grad_fn is not None and seen == [True]
    torch.vmap(lambda row: row @ x)(x)
    with torch.inference_mode():
        x @ x
    layer_hook.set_paused(True)
    x @ x
    assert seen == [True, False, False]
