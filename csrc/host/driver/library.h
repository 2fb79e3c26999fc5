// Calling a vendor's library without linking it: ours must load with any torch, and with no GPU.
#pragma once
#include <cstdint>
#include <stdexcept>
#include <string>

#include "host/driver/os.h"

namespace sageattn {

class Library {
 public:
  Library(const char* name, void* (*open)(const char*), const char* remedy)
      : name_(name), remedy_(remedy), handle_(open(name)) {
    if (!handle_) throw std::runtime_error("cannot open " + name_ + "; " + remedy_);
  }

  template <class Signature>
  Signature* function(const char* name) const {
    if (void* address = os::find_symbol(handle_, name)) {
      return reinterpret_cast<Signature*>(address);
    }
    throw std::runtime_error(name_ + " has no " + name + "; " + remedy_);
  }

 private:
  std::string name_, remedy_;
  void* handle_;
};

// A function of Api::library() that throws Api::describe(status) when it fails.
template <class Api, class... Arguments>
class CheckedCall {
 public:
  explicit CheckedCall(const char* name)
      : unchecked(Api::library().template function<int(Arguments...)>(name)), name_(name) {}
  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...)) {
      throw std::runtime_error(std::string(name_) + " failed: " + Api::describe(status));
    }
  }

  int (*const unchecked)(Arguments...);

 private:
  const char* name_;
};

// Api::torch() is torch's GPU library. ROCm's keeps CUDA's name for this function.
template <class Api>
void* current_stream(int index) {
  static const auto get = Api::torch().template function<int32_t(int32_t, void**)>(
      "aoti_torch_get_current_cuda_stream");
  void* stream;
  if (get(index, &stream) != 0) throw std::runtime_error("cannot get torch's current stream");
  return stream;
}

}  // namespace sageattn
