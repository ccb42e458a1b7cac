from tests.recovery.conftest import clean  # noqa: F401
