"""Runs the public call down to a mock CUDA driver, on a torch that has no CUDA."""

import pytest

pytest.register_assert_rewrite("mock_cuda.checks")
