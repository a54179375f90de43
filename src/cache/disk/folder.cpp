#include "cache/disk/folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <optional>
#include <random>

#include "cache/disk/entry.h"
#include "core/errors.h"

namespace ampflash {
namespace {

namespace fs = std::filesystem;

constexpr size_t kIdDigits = 16;
constexpr std::string_view kSubfolderSuffix = ".ampflash";
// The cache never fills a disk. It leaves this much free, or a twentieth of the disk if that is less.
constexpr int64_t kSpareBytes = int64_t{1} << 30;

std::string_view suffix_of(FileKind kind) { return kind == FileKind::kPrefix ? ".prefix" : ".page"; }

std::string name_from(uint64_t id, std::string_view suffix) {
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits), id, suffix);
}

// The inverse of `name_from`. Returns nothing for any other name, so that a user's own files are never deleted.
std::optional<uint64_t> id_in(const fs::path& path, std::string_view suffix) {
  const std::string name = path.filename();
  const uint64_t id = std::strtoull(name.c_str(), nullptr, 16);
  return name == name_from(id, suffix) ? std::optional(id) : std::nullopt;
}

std::vector<fs::directory_entry> entries_of(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator(); entry.increment(error)) {
    if (!entry->is_symlink(error)) entries.push_back(*entry);
  }
  return entries;
}

void list_subfolder(const fs::path& subfolder, std::vector<CacheFolder::Listed>& files) {
  for (const fs::directory_entry& entry : entries_of(subfolder)) {
    for (const FileKind kind : {FileKind::kPrefix, FileKind::kPage}) {
      const std::optional<uint64_t> id = id_in(entry, suffix_of(kind));
      if (!id) continue;
      std::error_code error;
      const auto bytes = static_cast<int64_t>(entry.file_size(error));  // fails for all but regular files
      if (!error) files.push_back({{kind, *id}, entry, entry.last_write_time(error), bytes});
    }
  }
}

// Sorts the least recently used files first. Using a prefix gives its file and its pages' files the same time. Such
// ties put the prefix first, so that it is evicted before the pages that it needs.
void sort_by_use(std::vector<CacheFolder::Listed>& files) {
  std::ranges::sort(files, {}, [](const CacheFolder::Listed& file) { return std::pair(file.used, file.name.kind); });
}

[[noreturn]] void throw_errno(const char* action) {
  throw Error(concat(action, " failed: ", std::generic_category().message(errno)));
}

}  // namespace

uint64_t new_file_id() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

bool File::read(std::span<char> bytes) const {
  return std::fread(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size();
}

void File::write(std::string_view bytes) const {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) != bytes.size() || std::fflush(stream_.get()) != 0)
    throw_errno("writing a file");
}

CacheFolder::CacheFolder(const DiskCacheSpec& spec)
    : root_(spec.folder),
      own_(root_ / name_from(checksum(spec.identity), kSubfolderSuffix)),
      limit_bytes_(spec.limit_bytes) {}

std::vector<CacheFolder::Listed> CacheFolder::list() const {
  std::vector<Listed> files;
  list_subfolder(own_, files);
  sort_by_use(files);
  return files;
}

File CacheFolder::open(FileName name) const {
  // Without O_NONBLOCK, opening would hang if the file had been replaced by a named pipe.
  const int descriptor = open_descriptor(name, O_RDONLY | O_NONBLOCK);
  return File(descriptor < 0 ? nullptr : fdopen(descriptor, "rb"));
}

File CacheFolder::create(FileName name) const {
  fs::create_directories(root_);
  if (mkdir(own_.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw_errno("creating a subfolder");
  const int descriptor = open_descriptor(name, O_WRONLY | O_CREAT | O_EXCL);
  if (descriptor < 0) throw_errno("creating a file");
  return File(fdopen(descriptor, "wb"));
}

bool CacheFolder::touch(FileName name, Time time) const {
  std::error_code error;
  fs::last_write_time(path_of(name), time, error);
  return !error;
}

void CacheFolder::remove(FileName name) const { unlink(path_of(name).c_str()); }

CacheFolder::Eviction CacheFolder::make_room(int64_t new_bytes, int64_t kept_bytes) const {
  fs::create_directories(root_);
  std::vector<Listed> files;
  for (const fs::directory_entry& subfolder : entries_of(root_)) {
    if (id_in(subfolder, kSubfolderSuffix)) list_subfolder(subfolder, files);
  }
  Eviction eviction;
  for (const Listed& file : files) eviction.bytes_left += file.bytes;

  const fs::space_info disk = fs::space(root_);
  const int64_t spare = std::min(kSpareBytes, static_cast<int64_t>(disk.capacity / 20));
  const int64_t room = std::min(limit_bytes_, eviction.bytes_left + static_cast<int64_t>(disk.available) - spare);
  if (new_bytes + kept_bytes > room) throw Error("the disk is full");

  sort_by_use(files);
  for (const Listed& file : files) {
    if (eviction.bytes_left + new_bytes <= room) break;
    if (unlink(file.path.c_str()) != 0 && errno != ENOENT) continue;
    eviction.bytes_left -= file.bytes;
    if (file.path.parent_path() != own_) {
      rmdir(file.path.parent_path().c_str());  // succeeds only once the subfolder is empty
    } else if (file.name.kind == FileKind::kPrefix) {
      eviction.own_prefixes.push_back(file.name.id);
    }
  }
  return eviction;
}

fs::path CacheFolder::path_of(FileName name) const { return own_ / name_from(name.id, suffix_of(name.kind)); }

// Returns -1 and sets errno if opening fails. Throws if another user can enter the subfolder, since that user could
// read prompts from it or plant files in it.
int CacheFolder::open_descriptor(FileName name, int flags) const {
  const int folder = ::open(own_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (folder < 0) return -1;
  struct stat status{};
  const auto is_private = [&] {
    return fstat(folder, &status) == 0 && status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
  };
  // Copying the cache, as to another disk, may have widened the subfolder's permissions, so try to restore them.
  const bool is_usable = is_private() || (status.st_uid == geteuid() && fchmod(folder, S_IRWXU) == 0 && is_private());
  if (!is_usable) {
    close(folder);
    throw Error(concat(own_.string(), " belongs to another user, or its file system cannot keep it private"));
  }
  const int file = openat(folder, path_of(name).filename().c_str(), flags | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
  close(folder);
  return file;
}

}  // namespace ampflash
