"""One module per family of formats. Each registers its rules on import, and they are imported in file name order."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
