"""atheris's entry point for the Python parsers."""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["elfprobe"], enable_loader_override=False):
    import pkgutil

    import elfprobe

    for module in pkgutil.walk_packages(elfprobe.__path__, "elfprobe."):
        if module.name.split(".")[1] in (
            "_containers",
            "_devices",
            "_elf",
            "_images",
            "_symbolize",
        ):
            __import__(module.name)
    from support.exercise import exercise

atheris.Setup(sys.argv, exercise)
atheris.Fuzz()
