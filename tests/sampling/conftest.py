from tests.model.conftest import checkpoint_of

__all__ = ["checkpoint_of"]
