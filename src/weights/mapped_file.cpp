#include "weights/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr const char* kChangedAdvice = "; let whatever writes it finish, and start again";

// The SIGBUS handler may lock this mutex without deadlock: it runs on the thread whose read of the weights failed, and
// no thread holds the mutex while it reads weights.
std::mutex mutex;
std::vector<MappedFile*> open_files;
int readers = 0;
struct sigaction earlier_action;

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  if (info->si_code > 0) {  // a fault, not a signal that someone sent
    const std::scoped_lock lock(mutex);
    if (std::ranges::any_of(open_files, [&](MappedFile* file) { return file->absorb_fault(info->si_addr); })) return;
  }
  sigaction(signal, &earlier_action, nullptr);
  raise(signal);
}

// Our SIGBUS handler is installed while at least one of these objects exists. Destroying the last of them restores the
// handler that was installed before.
struct BusErrorHandler : NoCopy {
  BusErrorHandler() {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    const std::scoped_lock lock(mutex);
    if (readers++ == 0) sigaction(SIGBUS, &action, &earlier_action);
  }
  ~BusErrorHandler() {
    const std::scoped_lock lock(mutex);
    if (--readers == 0) sigaction(SIGBUS, &earlier_action, nullptr);
  }
};

int64_t modified_ns_of(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

std::string changed(const std::string& path) {
  return concat(path, " changed while it was being loaded", kChangedAdvice);
}

std::string unreadable(const std::string& path) {
  const int failure = errno;
  return concat("cannot read ", path, ": ", std::generic_category().message(failure));
}

}  // namespace

MappedFile::MappedFile(std::string path, int64_t modified_ns)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw Error(unreadable(path_));
  try {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0) throw Error(unreadable(path_));
    modified_ns_ = modified_ns_of(status);
    if (modified_ns != 0 && modified_ns != modified_ns_) throw Error(changed(path_));
    void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (data == MAP_FAILED) throw Error(unreadable(path_));
    bytes_ = {static_cast<std::byte*>(data), static_cast<size_t>(status.st_size)};
  } catch (...) {
    close(descriptor_);
    throw;
  }
  const std::scoped_lock lock(mutex);
  open_files.push_back(this);
}

MappedFile::~MappedFile() {
  const std::scoped_lock lock(mutex);
  std::erase(open_files, this);
  munmap(bytes_.data(), bytes_.size());
  close(descriptor_);
}

// Checks the open descriptor, not the path. If the path is deleted, or another file is renamed to it, our mapping is
// still intact.
void MappedFile::check_intact() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw Error(unreadable(path_));
  if (status.st_size < std::ssize(bytes_)) {
    throw Error(concat(path_, " was truncated from ", bytes_.size(), " to ", status.st_size,
                       " bytes while it was being loaded", kChangedAdvice));
  }
  if (modified_ns_of(status) != modified_ns_) throw Error(changed(path_));
  if (faulted_) throw Error(concat("reading ", path_, " failed; check its disk or network folder, and start again"));
}

bool MappedFile::absorb_fault(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(bytes_.data()) >= bytes_.size()) return false;
  faulted_ = true;
  return mmap(bytes_.data(), bytes_.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void survive_read_faults(const std::function<void()>& read) {
  const BusErrorHandler handler;
  read();
}

}  // namespace ampflash
