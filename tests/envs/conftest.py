import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_bytecode(pytestconfig):
    """Where bytecode is switched off, each child process would spend seconds compiling its imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(pytestconfig.rootpath / "build/bytecode"))
        yield
