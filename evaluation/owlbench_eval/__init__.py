"""Score vocabularies and detectors on labelled images, compare them, and tune them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
