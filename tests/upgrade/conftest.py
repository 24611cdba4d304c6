import pytest

pytest.register_assert_rewrite("tests.upgrade.extension_checks", "tests.upgrade.observing")
