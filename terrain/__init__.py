"""Profile and compare the weight geometry of neural networks.

The public API is listed in `__init__.pyi`. Names are imported on first use, so `import terrain` is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
