from tests.backends.roster import backend  # noqa: F401
from tests.training.conftest import stopper  # noqa: F401
