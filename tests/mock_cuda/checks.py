"""What the mock driver must see, on any operating system."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
TARGET_OF = {
    "8.0": "sm80",
    "8.6": "sm86",
    "8.9": "sm89",
    "9.0": "sm90",
    "10.3": "sm100",
    "11.0": r"ptx\d*",
    "12.0": "sm120",
}


def compile_mock(library, *compiler):
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{HERE.parents[1]}/csrc"]
    subprocess.run([*compiler, *options, HERE / "driver.cpp", "-o", library], check=True)
    return library


class DriverChecks:
    """A subclass adds the fixture `report`: what calls.py prints for the keys of TARGET_OF."""

    @pytest.fixture(params=TARGET_OF)
    def capability(self, request, report):
        if not any(re.match(f"{TARGET_OF[request.param]}_", name) for name in report["files"]):
            pytest.skip("this build leaves that target out")
        return request.param

    @pytest.mark.parametrize("head_dim", [64, 128])
    def test_a_gpu_gets_its_code_object_and_the_callers_arguments(
        self, report, capability, head_dim
    ):
        call = report[f"head dim {head_dim}"][capability]
        assert "error" not in call
        gpu = list(TARGET_OF).index(capability)
        for launch in call["launches"]:
            assert re.match(rf"{TARGET_OF[capability]}_d{head_dim}\b", launch["image"])
            assert (launch["gpu"], launch["stream"]) == (gpu, 2**40 + gpu)
        last = call["launches"][-1]
        assert "attend" in last["kernel"]
        assert {name: last[name] for name in call["given"]} == call["given"]
        assert call["pushed contexts"] == 0

    @pytest.mark.parametrize(
        ("situation", "message"),
        [
            ("old driver", r"cannot load \S+: .*invalid.*CUDA 11\.8; install a current NVIDIA"),
            ("no CUDA torch", r"cannot open \S*torch_cuda\S+; install a CUDA build of torch"),
        ],
    )
    def test_a_native_error_names_its_remedy_and_leaks_nothing(
        self, report, capability, situation, message
    ):
        call = report[situation][capability]
        assert re.search(message, call["error"])
        assert call["launches"] == [] and call["pushed contexts"] == 0
        assert set(call["references"]) == {1}

    def test_a_failed_load_fails_alike_the_next_time(self, report, capability):
        assert report["old driver, again"][capability] == report["old driver"][capability]
