from tests.writer.conftest import mock, mock_pool, site

__all__ = ["mock", "mock_pool", "site"]
