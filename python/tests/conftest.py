"""The tests run against the installed package: `pip install ./python`, then `pytest python`."""

import pytest

pytest.register_assert_rewrite("rig")
