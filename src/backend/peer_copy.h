#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ampflash {

struct PeerCopy {
  bool direct = false;  // whether the driver granted peer access; if not, the copy went through host memory
  double seconds = 0;
  std::vector<std::byte> arrived;  // the destination buffer, zeroed before the copy and read back after it
};

// Whether the driver would let one card reach the other's memory, over NVLink or PCIe.
bool grants_peer_access(int source, int destination);

// Times a peer-to-peer copy. Also returns the bytes that arrived, for the caller to check: some machines grant peer
// access, report success and deliver nothing. Call this in a process of its own, since it hangs on some machines and
// leaves peer access enabled. The two cards may be the same.
PeerCopy copy_between_cards(int source, int destination, std::span<const std::byte> data);

}  // namespace ampflash
