"""Lets Triton 3.6's interpreter run with numpy 2.4, in which `int` no longer takes an array of one element.

The interpreter holds scalars as such arrays, and so fails at any loop whose bounds are not constants.
"""

import sys
from importlib.machinery import PathFinder

INTERPRETER = "triton.runtime.interpreter"


def mend(interpreter):
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


class MendOnImport:
    """Most processes never import Triton, and some must not."""

    def find_spec(self, name, path, target=None):
        if name != INTERPRETER:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), mend(module))
        return spec


def install():
    if INTERPRETER in sys.modules:
        mend(sys.modules[INTERPRETER])
    else:
        sys.meta_path.insert(0, MendOnImport())
