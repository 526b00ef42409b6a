// IEEE arithmetic for the length of a call, whatever state the process is in.
#pragma once
#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace qb {

// Libraries built with -ffast-math leave the process flushing denormals to zero, which would change
// the ties. The pool's threads start under this guard, and keep the state that they inherit.
#ifdef __x86_64__
// No code here uses the x87 unit, and saving its state too would take a tenth of a small call.
class IeeeArithmetic {
 public:
  IeeeArithmetic() : callers_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~IeeeArithmetic() { _mm_setcsr(callers_); }

 private:
  const unsigned callers_;
};
#else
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
#endif

}  // namespace qb
