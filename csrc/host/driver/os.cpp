#include "host/driver/os.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace sageattn::os {

#ifdef _WIN32

const char* const kCudaDriver = "nvcuda.dll";
const char* const kTorchCuda = "torch_cuda.dll";
const char* const kTorchHip = "torch_hip.dll";

void* open_library(const char* name) {
  return LoadLibraryExA(name, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void* loaded_library(const char* name) { return GetModuleHandleA(name); }

namespace {

template <class T>
const T* in_image(void* library, size_t offset) {
  return reinterpret_cast<const T*>(static_cast<const char*>(library) + offset);
}

void* find_export(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace

// Each import is known by an address that the loader bound, since two DLLs may share a name.
void* find_symbol(void* library, const char* name) {
  if (void* own = find_export(library, name)) return own;
  const auto* headers =
      in_image<IMAGE_NT_HEADERS>(library, in_image<IMAGE_DOS_HEADER>(library, 0)->e_lfanew);
  const DWORD table =
      headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress;
  if (!table) return nullptr;
  for (auto* entry = in_image<IMAGE_IMPORT_DESCRIPTOR>(library, table); entry->Name; ++entry) {
    const LPCWSTR bound = *in_image<LPCWSTR>(library, entry->FirstThunk);
    HMODULE linked;
    if (bound && GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, bound, &linked)) {
      if (void* address = find_export(linked, name)) return address;
    }
  }
  return nullptr;
}

// In wide characters, because a user's folder may be named outside the ANSI code page.
std::filesystem::path own_path() {
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, reinterpret_cast<LPCWSTR>(&own_path),
                     &self);
  std::wstring path(UNICODE_STRING_MAX_CHARS, L'\0');
  path.resize(GetModuleFileNameW(self, path.data(), UNICODE_STRING_MAX_CHARS));
  return path;
}

#else

const char* const kCudaDriver = "libcuda.so.1";
const char* const kTorchCuda = "libtorch_cuda.so";
const char* const kTorchHip = "libtorch_hip.so";

void* open_library(const char* name) { return dlopen(name, RTLD_LAZY); }

void* loaded_library(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::filesystem::path own_path() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&own_path), &self);
  return self.dli_fname;
}

#endif

}  // namespace sageattn::os
