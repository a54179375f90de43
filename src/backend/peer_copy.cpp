#include "backend/peer_copy.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "backend/cuda_backend.h"

namespace ampflash {
namespace {

using cuda::check;

// The copy is timed this many times, and the fastest is reported, since the first also pays for setting up the link.
constexpr int kCopies = 3;

bool enable_peer_access(int source, int destination) {
  if (!grants_peer_access(source, destination)) return false;
  check(cudaSetDevice(source), "opening a card");
  check(cudaDeviceEnablePeerAccess(destination, 0), "enabling peer access");
  return true;
}

}  // namespace

bool grants_peer_access(int source, int destination) {
  int granted = 0;
  if (source != destination) check(cudaDeviceCanAccessPeer(&granted, source, destination), "asking for peer access");
  return granted != 0;
}

PeerCopy copy_between_cards(int source, int destination, std::span<const std::byte> data) {
  const size_t bytes = data.size();
  PeerCopy copy{enable_peer_access(source, destination), INFINITY, std::vector<std::byte>(bytes)};
  Team alone(1);

  CudaBackend receiver({.card = destination, .stream = make_stream(destination), .team = &alone});
  const Buffer received = receiver.allocate(bytes);
  receiver.copy(received.get(), copy.arrived.data(), bytes);
  receiver.synchronize();

  CudaBackend sender({.card = source, .stream = make_stream(source), .team = &alone});
  const Buffer sent = sender.allocate(bytes);
  sender.copy(sent.get(), data.data(), bytes);
  sender.synchronize();
  for (int repeat = 0; repeat < kCopies; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    check(cudaMemcpyPeerAsync(received.get(), destination, sent.get(), source, bytes, sender.stream()),
          "copying between cards");
    sender.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    copy.seconds = std::min(copy.seconds, taken.count());
  }

  receiver.bind_thread();
  receiver.copy(copy.arrived.data(), received.get(), bytes);
  receiver.synchronize();
  return copy;
}

}  // namespace ampflash
