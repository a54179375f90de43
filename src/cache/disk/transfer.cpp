#include "cache/disk/transfer.h"

#include <mutex>

#include "cache/disk/entry.h"

namespace ampflash {
namespace {

// Blocks are copied in pieces of this size. A decoding round's own small copies use the same copy engines, and so may
// have to wait for one piece, which takes about 0.1 ms.
constexpr int64_t kPieceBytes = 2 << 20;

}  // namespace

Buffer CacheMemory::allocate_buffer() const {
  return ranks.front()->backend().allocate_host(std::min(kPieceBytes, ranks.front()->block_bytes()));
}

Transfer::Transfer(const CacheMemory& memory, const CacheMoves& pending, const std::vector<Place>& places)
    : ranks_(memory.ranks), fences_(memory.apply(pending)) {
  for (const Place place : places) {
    for (const RankCache* rank : ranks_) blocks_.push_back(rank->address(place));
  }
}

uint64_t Transfer::write(size_t index, const File& file, const Buffer& buffer) {
  for (const Fence& wait : fences_) wait();
  uint64_t sum = 0;
  for (const Piece& piece : pieces_of(index)) {
    copy(piece, buffer.get(), piece.address);
    if (cancelled_) break;
    const std::string_view bytes(reinterpret_cast<const char*>(buffer.get()), piece.bytes);
    sum = checksum(bytes, sum);
    file.write(bytes);
  }
  return sum;
}

bool Transfer::read(size_t index, const File& file, uint64_t expected, const Buffer& buffer) {
  for (const Fence& wait : fences_) wait();
  uint64_t sum = 0;
  for (const Piece& piece : pieces_of(index)) {
    const std::span bytes(reinterpret_cast<char*>(buffer.get()), piece.bytes);
    if (cancelled_ || !file.read(bytes)) return false;
    sum = checksum({bytes.data(), bytes.size()}, sum);
    copy(piece, piece.address, buffer.get());
  }
  return sum == expected;
}

void Transfer::cancel() {
  cancelled_ = true;
  const std::unique_lock no_copy_is_running(copying_);
}

std::vector<Transfer::Piece> Transfer::pieces_of(size_t index) const {
  std::vector<Piece> pieces;
  for (size_t at = index * ranks_.size(); const RankCache* rank : ranks_) {
    std::byte* block = blocks_[at++];
    for (int64_t offset = 0; offset < rank->block_bytes(); offset += kPieceBytes) {
      const auto bytes = static_cast<size_t>(std::min(kPieceBytes, rank->block_bytes() - offset));
      pieces.push_back({&rank->backend(), block + offset, bytes});
    }
  }
  return pieces;
}

void Transfer::copy(const Piece& piece, void* destination, const void* source) {
  const std::shared_lock lock(copying_);
  if (cancelled_) return;
  piece.backend->copy_now(destination, source, piece.bytes);
  copied_bytes_ += static_cast<int64_t>(piece.bytes);
}

}  // namespace ampflash
