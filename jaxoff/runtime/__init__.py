"""Helpers for working with JAX, which know nothing about decision processes.

The ones that most modules use are listed in ``__init__.pyi``, and can be imported from here. They
load on first use, so that the command line can import `interrupts` without importing JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
