"""PCA shape models. The functions here correspond to the `formlets model` commands."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
