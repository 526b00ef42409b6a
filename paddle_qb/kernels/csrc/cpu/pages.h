// A large output often lies on fresh pages, and a fault for each takes longer than the kernel.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace qb {

// Asks for many pages in one call, unless they are there already. It is advice, and may fail.
class OutputPages {
 public:
  OutputPages(void* start, size_t bytes) {
    if (!start || bytes < 1 << 18) return;
#ifdef __linux__
    const uintptr_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<uintptr_t>(start);
    const uintptr_t first = (address + page - 1) & -page, end = (address + bytes) & -page;
    // A heap grows and shrinks at its end, so the last page speaks for the others.
    unsigned char is_resident = 0;
    if (mincore(pointer(end - page), page, &is_resident) == 0 && is_resident & 1) return;
    // From the size at which NumPy does. Below it, clearing a huge page costs more than it saves.
    if (bytes >= 1 << 22) madvise(pointer(first), end - first, MADV_HUGEPAGE);
    first_ = first, end_ = end;
#endif
  }

  void prepare_all() const { populate(first_, end_); }

  // For a writer that is about to fill this part, and in the end fills all. It prepares the pieces
  // that begin there, so that the zeros are still in the cache when they are overwritten.
  void prepare(const void* start, const void* end) const {
    populate(next_piece(start), next_piece(end));
  }

 private:
  static constexpr uintptr_t kPiece = 1 << 21;  // a huge page

  uintptr_t next_piece(const void* place) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(place);
    return address <= first_ ? first_ : std::min((address + kPiece - 1) & -kPiece, end_);
  }

  static void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

  static void populate(uintptr_t first, uintptr_t end) {
    constexpr int kPopulateWrite = 23;  // Linux's MADV_POPULATE_WRITE, which older headers lack
    if (first < end) madvise(pointer(first), end - first, kPopulateWrite);
  }

  uintptr_t first_ = 0, end_ = 0;  // of the whole pages, if they are fresh
};

}  // namespace qb
