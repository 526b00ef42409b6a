// IEEE arithmetic for the length of a call, whatever state the process is in.
#pragma once
#include <cfenv>

namespace qb {

// Libraries built with -ffast-math leave the process flushing denormals to zero, which would change
// the ties. The pool's threads start under this guard, and keep the state that they inherit.
class IeeeArithmetic {
 public:
  IeeeArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace qb
