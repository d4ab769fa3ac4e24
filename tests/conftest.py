import warnings

import pytest

import polyacc
from polyacc.codegen.native import release_llvm
from tests.support import haste  # noqa: F401

pytest.register_assert_rewrite("tests.support.compare")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/data/golden")


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("cuda")]
    if marked and not polyacc.device_name():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="there is no usable GPU"))


@pytest.fixture(autouse=True)
def llvm_is_free():
    """An interrupt in numba's own code can leave the lock held, and a later test with threads would hang."""
    yield
    if release_llvm():
        warnings.warn("this test left llvmlite's lock held", stacklevel=1)


@pytest.fixture(params=["emulate", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    return request.param


@pytest.fixture(params=["emulate", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The targets that run GPU kernels."""
    return request.param


@pytest.fixture
def golden(request):
    """Compare a text with a file, or write it there under --update-golden."""

    def check(path, text, otherwise=None):
        if request.config.getoption("--update-golden"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        elif otherwise and path.read_text() != text:
            otherwise(f"the golden files were made with {path.read_text().strip()}")
        else:
            assert text == path.read_text()

    return check
