"""The HIP driver under Wine: it must use the runtime that torch is linked to, and no namesake."""

import os
import subprocess

from installs import ROOT, TOOLCHAIN

RUNTIME = r"""
#include <cstdio>
extern "C" {
int hipDriverGetVersion(int* version) { return *version = 0; }
int hipGetDevice(int* index) { return *index = 0; }
int hipSetDevice(int) { return 0; }
int hipDeviceGetAttribute(int* value, int, int) { return *value = 1, 0; }
int hipModuleLoadData(const void** module, const void* image) { return *module = image, 0; }
int hipModuleGetFunction(void** function, void* module, char*) { return *function = module, 0; }
int hipFuncGetAttribute(int* value, int, void*) { return *value = 256, 0; }
int hipModuleLaunchKernel(char* image, int blocks, int, int, int threads, int, int, int,
                          char* stream, void**, void**) {
  return std::printf("%s ran %s: %d x %d on %s", OWNER, image, blocks, threads, stream), 0;
}
}
"""
TORCH = r"""
extern "C" int hipSetDevice(int);
extern "C" int aoti_torch_get_current_cuda_stream(int index, const char** stream) {
  return *stream = "torch's stream", hipSetDevice(index);
}
"""
PROGRAM = r"""
#include <windows.h>
#include <filesystem>
#include "host/driver/driver.h"
bool load(const char* path) {
  const auto absolute = std::filesystem::absolute(path);
  return LoadLibraryExW(absolute.c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
}
int main() {
  if (!load("system/amdhip64_6.dll") || !load("torch/torch_hip.dll")) return 1;
  if (!load("system/amdhip64_7.dll")) return 1;
  auto& gpu = sageattn::Gpu::at(sageattn::Vendor::kAmd, 0);
  gpu.launch(gpu.load("kernels.co", "kernel", 0), 5, nullptr);
}
"""


def test_a_launch_reaches_the_runtime_that_torch_links(tmp_path):
    def build(name, source, *options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        compiler = [TOOLCHAIN / "bin/x86_64-w64-mingw32-g++", "-std=c++17", "-static", "-o", name]
        command = [*compiler, "-xc++", "-", "-xnone", *options]
        subprocess.run(command, input=source.encode(), cwd=tmp_path, check=True)

    for owner, release in (("torch", 7), ("system", 6), ("system", 7)):
        build(f"{owner}/amdhip64_{release}.dll", RUNTIME, "-shared", f'-DOWNER="{owner}"')
    build("torch/torch_hip.dll", TORCH, "-shared", "torch/amdhip64_7.dll")
    host = ROOT / "csrc/host/driver"
    build("program.exe", PROGRAM, f"-I{ROOT}/csrc", host / "os.cpp", *host.glob("driver*.cpp"))
    (tmp_path / "kernels.co").write_text("our kernels")

    wine = os.environ | {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    printed = subprocess.check_output(["wine", "program.exe"], cwd=tmp_path, env=wine, text=True)
    assert printed == "torch ran our kernels: 5 x 256 on torch's stream"
