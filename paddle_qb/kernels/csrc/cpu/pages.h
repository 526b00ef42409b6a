// A large output often lies on fresh pages, and a fault for each takes longer than the kernel.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

namespace qb {

// Asks for all pages in one call, unless they are there already. It is advice, and may fail.
inline void prepare_to_write([[maybe_unused]] void* start, size_t bytes) {
  if (!start || bytes < 1 << 18) return;
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const size_t page = sysconf(_SC_PAGESIZE), skipped = -reinterpret_cast<uintptr_t>(start) % page;
  char* const first = static_cast<char*>(start) + skipped;
  const size_t length = (bytes - skipped) / page * page;
  // A heap grows and shrinks at its end, so the last page speaks for the others.
  unsigned char is_resident = 0;
  if (mincore(first + length - page, page, &is_resident) == 0 && is_resident & 1) return;
  // From the size at which NumPy does. Below it, clearing a huge page costs more than it saves.
  if (bytes >= 1 << 22) madvise(first, length, MADV_HUGEPAGE);
  madvise(first, length, kPopulateWrite);
#endif
}

}  // namespace qb
