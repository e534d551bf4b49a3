"""The backends under test. One more line in `BACKENDS` puts a new one through every op case and engine test."""

from functools import partial

import pytest

from uzaleat.backends.cpu import CpuBackend
from uzaleat.backends.cpu.library import instruction_sets
from uzaleat.backends.reference import ReferenceBackend

BACKENDS = {
    "reference": ReferenceBackend,
    **{name: partial(CpuBackend, 2, name) for name in instruction_sets()},
}


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()
