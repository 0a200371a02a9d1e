"""Gets objects to workers: with every adapter in place, and every failure explained.

`_pickling` raises whatever stopped it, which names a type and never the attribute. Looking for culprits ahead of time
would slow down each payload that has none. So `checked` first just packs. Only after a failure does `fallbacks` walk
the payload, and then either has the culprits inherited (`inheriting`), left behind (`proxy`, `dropping`) or named.

Ranks that are forks of the caller need next to nothing packed, and `forks` packs that. `dumps` makes plain bytes, and
`collectives` sends among ranks, with `signing` for what crosses a network.
"""

from torchferry import _adapters as _adapters
from torchferry._state import libraries as libraries  # importing it has each launch compare the libraries
