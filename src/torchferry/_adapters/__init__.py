"""Adapters renew, reopen or rebuild what pickle cannot copy. There is one file for each family of objects.

Importing this package registers them all. Every worker does so, which is why none of them imports the library that it
adapts until an object of that library crosses.
"""

import importlib
import pkgutil

from torchferry._adapters import _plugins

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
_plugins.install()
