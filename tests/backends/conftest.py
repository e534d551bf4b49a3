import pytest

from tests.backends.roster import backend_fixture

backend = backend_fixture()

# A software driver compiles wkv7 again for each width, which takes up to a minute.
SLOW_ON_VULKAN = [f"wkv7 of width {width}" for width in (5, 9, 15, 37, 113, 128)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("name") in SLOW_ON_VULKAN and parameters.get("backend", "").startswith("vulkan"):
            item.add_marker(pytest.mark.full)
