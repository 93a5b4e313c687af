import matplotlib
import pytest

from tests import samples

matplotlib.use("Agg")


@pytest.fixture
def data():
    return samples.mixed()


@pytest.fixture(scope="session")
def models():
    return samples.models()
