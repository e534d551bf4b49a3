import re

import pytest

from tests.backends.roster import backend_fixture

backend = backend_fixture()

# A software driver takes seconds to compile each recurrence for each width and kind, and the matmul for each tile,
# alignment and few rows. The cases that are left share their pipelines with other tests.
SLOW_ON_VULKAN = re.compile(
    r"wkv7 of width (?!5$|17$)|kept wkv7 of width 64|matmul (?!13x|1031x)\d+x|matmul of (1 |5 sliced)"
    r"|.*linear_attention (?!over|that|of a fixed|with a decay by .* and beta)|cumsum along the tokens"
)

# Likewise the packed matmul, for each form, tile and alignment. These few cases need only three pipelines.
PACKED = re.compile(r"test_parity\.py.*(bf16|int8|rounded)|test_packed\.py")
QUICK_PACKED = ["rounded matmul 4x65x17", "rounded matmul 9x131x65", "bf16 embedding 37x67"]


def is_slow_on_vulkan(item, name):
    return SLOW_ON_VULKAN.match(str(name)) or (PACKED.search(item.nodeid) and name not in QUICK_PACKED)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if str(parameters.get("backend")).startswith("vulkan") and is_slow_on_vulkan(item, parameters.get("name")):
            item.add_marker(pytest.mark.full)
