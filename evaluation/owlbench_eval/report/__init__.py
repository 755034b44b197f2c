"""Runs compared in one report: as an object, JSON, a page and tables. See docs/reports.md."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
