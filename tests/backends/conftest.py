from tests.backends.roster import backend_fixture

backend = backend_fixture()
