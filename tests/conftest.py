import pytest

from tests.support.rig import KINDS, Rig


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("kinds")
        metafunc.parametrize("rig", marker.args if marker else KINDS, indirect=True)


@pytest.fixture
def rig(request):
    """A pool of each kind, or of those that the `kinds` mark names."""
    rig = Rig(request.param)
    yield rig
    rig.finish()
