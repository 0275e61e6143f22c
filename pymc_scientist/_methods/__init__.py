"""The built-in methods. Each file registers itself, exactly as an outside plugin would."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
