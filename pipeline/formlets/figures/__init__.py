"""Figure functions. Each returns a Matplotlib figure, and single-panel ones accept `ax`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
