// The one way in which the interpreter refuses a kernel.
#pragma once
#include <stdexcept>
#include <string>

namespace rdna {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(const std::string& what) {
  throw Fault(what);
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

}  // namespace rdna
