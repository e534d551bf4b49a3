import re

import pytest

from tests.backends.roster import backend_fixture

backend = backend_fixture()

# A software driver compiles wkv7 again for each width, which takes up to a minute.
SLOW_ON_VULKAN = [f"wkv7 of width {width}" for width in (5, 9, 15, 37, 113, 128)]

# Likewise the packed matmul, for each form, tile and alignment. These few cases need only three pipelines.
PACKED = re.compile(r"test_parity\.py.*(bf16|int8|rounded)|test_packed\.py")
QUICK_PACKED = ["rounded matmul 4x65x17", "rounded matmul 9x131x65", "bf16 embedding 37x67"]


def is_slow_on_vulkan(item, name):
    return name in SLOW_ON_VULKAN or (PACKED.search(item.nodeid) and name not in QUICK_PACKED)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if str(parameters.get("backend")).startswith("vulkan") and is_slow_on_vulkan(item, parameters.get("name")):
            item.add_marker(pytest.mark.full)
