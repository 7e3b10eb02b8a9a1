import pytest

from tests.distributed.conftest import stop_ranks  # noqa: F401

pytest.register_assert_rewrite("tests.promise.evaluating", "tests.promise.loading")
