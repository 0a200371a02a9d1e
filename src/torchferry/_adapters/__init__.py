"""Adapters renew, reopen or rebuild what pickle cannot copy. There is one file for each family of objects.

Models and datasets hold locks, open files, connections and native handles. Pickle refuses them, and a fork copies them
wrongly: two processes then share one file position, or wait for a lock whose holder is not there. No one rule fits all
of them, since a lock must be new, a file must be opened again, and a log must stay with the parent.

So each type has a reducer, which `@adapter` registers under the type's name. It returns how to make the receiver's
object, and notes how that differs from the original. If no faithful object can be made, it raises a `Refusal` that says
what to do. `in_forks` says whether a forked rank needs the reducer too, or can use its inherited copy.

Importing this package registers all adapters. Every worker does so, which is why none of them imports the library that
it adapts until an object of that library crosses.
"""

import importlib
import pkgutil

from torchferry._adapters import _plugins

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
_plugins.install()
