"""Code 2D outlines as an ellipse and a chain of local warps that cannot fold the plane.

>>> import formlets
>>> run = formlets.encode([[(0, 0), (4, 0), (4, 1), (1, 1), (1, 3), (0, 3)]], workers=1)
>>> round(formlets.decode(run)[0].area, 1)
6.0
"""

import lazy_loader

# The names in __init__.pyi are imported on first use, so `formlets --help` need not load Numba or xarray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
