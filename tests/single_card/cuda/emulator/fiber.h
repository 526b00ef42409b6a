// A stack of its own that runs until it pauses, and that the sanitizers see as a thread.
//
// Code that includes this is compiled without instrumentation, so that only the kernel's memory
// accesses are judged. The sanitizers' hooks are weak: they are null unless one is linked in.
#pragma once
#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake, const void* stack, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake, const void** stack, size_t* size);
}

namespace emulator {

// To ThreadSanitizer, what precedes a release happens before what follows a later acquire.
struct Ordering {
  void release() {
    if (__tsan_release) __tsan_release(this);
  }
  void acquire() {
    if (__tsan_acquire) __tsan_acquire(this);
  }
  void* own_word;
};

class Fiber {
 public:
  // Called by the host; returns when the fiber pauses. `main` starts with enter() and never
  // returns.
  void resume(void (*main)()) {
    if (!self_.stack) create(main);
    if (__tsan_get_current_fiber) host_.identity = __tsan_get_current_fiber();
    transfer(host_, self_);
  }

  void enter() { finish_switch(nullptr, host_); }
  void pause() { transfer(self_, host_); }

 private:
  struct Context {
    void* registers[5];
    ucontext_t* first_entry;
    const void* stack;
    size_t stack_bytes;
    void* identity;
  };

  void create(void (*main)()) {
    constexpr size_t kStackBytes = 128 << 10;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
    getcontext(&entry_);
    entry_.uc_stack.ss_sp = stack;
    entry_.uc_stack.ss_size = kStackBytes;
    makecontext(&entry_, main, 0);
    self_ = {
        {}, &entry_, stack, kStackBytes, __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr};
  }

  // swapcontext makes a system call each time, so ucontext only starts a fiber.
  [[gnu::noinline]] static void jump(Context& to) {
    if (!to.first_entry) __builtin_longjmp(to.registers, 1);
    ucontext_t* entry = to.first_entry;
    to.first_entry = nullptr;
    setcontext(entry);
  }

  [[gnu::noinline]] static void transfer(Context& from, Context& to) {
    constexpr unsigned kWithoutOrdering = 1;
    void* fake_stack = nullptr;
    if (__sanitizer_start_switch_fiber) {
      __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    }
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.identity, kWithoutOrdering);
    if (!__builtin_setjmp(from.registers)) jump(to);
    finish_switch(fake_stack, to);
  }

  static void finish_switch(void* fake_stack, Context& left) {
    if (__sanitizer_finish_switch_fiber) {
      __sanitizer_finish_switch_fiber(fake_stack, &left.stack, &left.stack_bytes);
    }
  }

  Context host_, self_;
  ucontext_t entry_;
};

}  // namespace emulator
