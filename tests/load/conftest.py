from tests.inserts.conftest import place, user

__all__ = ["place", "user"]
