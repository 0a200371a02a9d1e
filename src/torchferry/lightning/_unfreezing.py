"""DDP averages only the gradients of what was trainable when it was made. Layers unfrozen later would drift apart."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torchferry._compat import lightning

_FROZEN = "_ferry_frozen"


def note_frozen(wrapper: Any) -> None:
    if isinstance(wrapper, DistributedDataParallel):
        vars(wrapper)[_FROZEN] = [weight for weight in wrapper.parameters() if not weight.requires_grad]


def follow(strategy: Any) -> None:
    """Wraps the model in DDP again if some of it has been unfrozen. Call it before each step."""
    old = strategy.model
    frozen = vars(old).get(_FROZEN, ())
    if not any(weight.requires_grad for weight in frozen):
        return
    # Weights that the old wrapper covered are unfrozen for a moment, so that the new one covers them too. Otherwise
    # parts that are trained in turn would need a new wrapper at every step.
    uncovered = set(map(id, frozen))
    paused = [weight for weight in old.parameters() if not weight.requires_grad and id(weight) not in uncovered]
    paused = [weight for weight in paused if weight.is_floating_point() or weight.is_complex()]
    lightning.unwrap_ddp(strategy)
    for weight in paused:
        weight.requires_grad = True
    try:
        strategy.configure_ddp()
    finally:
        for weight in paused:
            weight.requires_grad = False
