"""Ways 4 and 5: one small file for each family of objects. Importing this package registers them all.

Every worker imports them, so none imports the library that it adapts until an object of that library crosses.
"""

import importlib
import pkgutil

from torchferry._adapters import _plugins

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
_plugins.install()
