"""Operator bindings from YAML: C++ registrations, a kernel header, Python functions and stubs.

`docs/opgen.md` is the guide. Generating imports neither torch nor any of the user's code.

    generate("specs", "softops", namespace="softops")
    build("softops", ["kernels.cpp"])
"""

from endospore.opgen.document import SpecError
from endospore.opgen.generator import Changes, build, generate

__all__ = ["Changes", "SpecError", "build", "generate"]
