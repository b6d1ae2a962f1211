"""Importing this module preloads the modules that most commands need. See forking.py."""

import os
import pkgutil
from importlib import import_module

os.environ["OPENBLAS_NUM_THREADS"] = "1"

for library in ("rjieba", "opencc", "turbohtml", "compression.zstd", "wcwidth", "webencodings", "psycopg", "tomllib"):
    import_module(library)
for package in map(import_module, ("mailfilter.app", "mailfilter.cli", "mailfilter.training", "mailfilter.sources")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
