"""The plugin kit: start a plugin package, and test a plugin against the contract.

The names are listed in `__init__.pyi` and imported on first use, because `terrain --help` loads this package.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
