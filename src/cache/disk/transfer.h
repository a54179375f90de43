#pragma once

#include <atomic>
#include <shared_mutex>

#include "cache/disk/folder.h"
#include "cache/rank_cache.h"

namespace ampflash {

// How the disk cache reaches the KV cache's memory.
struct CacheMemory {
  std::vector<const RankCache*> ranks;
  // Queues block copies on every rank, and returns fences for those and all work queued earlier.
  std::function<std::vector<Fence>(const CacheMoves&)> apply;

  [[nodiscard]] int64_t page_bytes() const { return std::ssize(ranks) * ranks.front()->block_bytes(); }
  // A pinned buffer, through which one thread's pages pass piece by piece.
  [[nodiscard]] Buffer allocate_buffer() const;
};

// Copies pages between KV cache blocks and files. It is made on the engine's thread and used on background threads. A
// page's file holds each rank's block in turn.
class Transfer : NoCopy {
 public:
  // `places` lists the pages' blocks. `pending` are the block copies that the pool has planned but no step has run yet.
  // The constructor queues those copies, since a page may not be in its block until they have run.
  Transfer(const CacheMemory& memory, const CacheMoves& pending, const std::vector<Place>& places);

  // These copy the page at `places[index]`. `write` returns the file's checksum, and `read` whether the file had
  // the expected one. Their results mean nothing once the transfer is cancelled.
  [[nodiscard]] uint64_t write(size_t index, const File& file, const Buffer& buffer);
  [[nodiscard]] bool read(size_t index, const File& file, uint64_t expected, const Buffer& buffer);

  // Once this returns, the blocks are not accessed again. It never waits for the disk.
  void cancel();
  [[nodiscard]] bool is_cancelled() const { return cancelled_; }
  [[nodiscard]] int64_t copied_bytes() const { return copied_bytes_; }

 private:
  struct Piece {
    const Backend* backend;
    std::byte* address;
    size_t bytes;
  };

  [[nodiscard]] std::vector<Piece> pieces_of(size_t index) const;
  void copy(const Piece& piece, void* destination, const void* source);

  std::vector<const RankCache*> ranks_;
  std::vector<Fence> fences_;
  std::vector<std::byte*> blocks_;  // the blocks' addresses, indexed [page][rank]
  std::shared_mutex copying_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int64_t> copied_bytes_ = 0;
};

}  // namespace ampflash
