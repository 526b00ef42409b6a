// A large output often lies on fresh pages, and a fault for each takes longer than the kernel.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include <initializer_list>

namespace qb {

// Asks for huge pages, as NumPy does, and for all pages in one call. It is advice, and may fail.
inline void prepare_to_write([[maybe_unused]] void* start, size_t bytes) {
  if (bytes < 1 << 20) return;
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const size_t page = sysconf(_SC_PAGESIZE), skipped = -reinterpret_cast<uintptr_t>(start) % page;
  for (const int advice : {MADV_HUGEPAGE, kPopulateWrite}) {
    madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / page * page, advice);
  }
#endif
}

}  // namespace qb
