import pytest

from rigs.privacy import repeatable_secrets


@pytest.fixture
def secrets():
    with repeatable_secrets(0):
        yield
