// What differs between Linux and Windows: shared libraries, and where this one lies.
#pragma once
#include <filesystem>

namespace sageattn::os {

extern const char* const kCudaDriver;
extern const char* const kTorchCuda;
extern const char* const kTorchHip;

// Each of these returns null if there is no such thing. Libraries are never closed.
void* open_library(const char* name);
void* loaded_library(const char* name);              // only if the process already has it
void* find_symbol(void* library, const char* name);  // in it, or in one that it links

std::filesystem::path own_path();

}  // namespace sageattn::os
