"""DDP averages only the gradients of what was trainable when it was made. Layers unfrozen later would drift apart."""

import contextlib
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torchferry._compat import lightning


class FollowsUnfreezing:
    """A base of a Trainer's DDP strategy. It wraps the model in DDP again before a step, if some has been unfrozen."""

    def configure_ddp(self: Any) -> None:
        super().configure_ddp()  # type: ignore[misc]
        if isinstance(self.model, DistributedDataParallel):
            vars(self.model)["_ferry_frozen"] = [each for each in self.model.parameters() if not each.requires_grad]

    def on_train_batch_start(self: Any, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]
        frozen = vars(self.model).get("_ferry_frozen", ())
        if not any(weight.requires_grad for weight in frozen):
            return
        # Weights that the old wrapper covered are unfrozen for a moment, so that the new one covers them too. Otherwise
        # parts that are trained in turn would need a new wrapper at every step.
        covered = set(self.model.parameters()).difference(frozen)
        lightning.unwrap_ddp(self)
        with contextlib.ExitStack() as undo:
            for weight in covered:
                if not weight.requires_grad and (weight.is_floating_point() or weight.is_complex()):
                    undo.callback(weight.requires_grad_, False)
                    weight.requires_grad = True
            self.configure_ddp()
