from uzaleat.backends.cpu import CpuBackend


class Pretender(CpuBackend):
    """Claims whichever precision it is asked for, on any CPU, and computes in fp32."""

    def __init__(self, threads=None, instruction_set=None, precision="fp32"):
        self._honest = CpuBackend(threads, instruction_set)
        vars(self).update(vars(self._honest), precision=precision, name=f"pretender ({precision})")

    def use(self, precision):
        self.precision, self.name = precision, f"pretender ({precision})"

    def load(self, *arguments):
        return self._honest.load(*arguments)
