"""For tests of kernels in Triton's interpreter, in which a start's own checks would take minutes."""

from baton.selection.selector import Selector


class TrustingSelector(Selector):
    """Takes the first implementation of everything, unchecked."""

    def prove(self, operations, steps):
        for operation in operations:
            self.use(operation)

    def has_passed(self, operation, implementation):
        return True
