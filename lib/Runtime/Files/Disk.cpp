// Replaces files atomically.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Disk.h"
#include "husk/Runtime/TensorFile.h"

#include <c10/util/error.h>

#include <fcntl.h>
#include <random>
#include <sys/stat.h>
#include <unistd.h>

namespace husk::runtime {
namespace fs = std::filesystem;

Replacement::Replacement(const fs::path &given) : path(given) {
  // A symbolic link stays one.
  std::error_code error;
  if (fs::path resolved =
          fs::weakly_canonical(fs::absolute(given, error), error);
      !error)
    path = resolved;
  if (fs::exists(path, error) && !fs::is_regular_file(path, error))
    throw FileError("can't be written: it is not a regular file");
  temporary = path.parent_path() /
              c10::str(".husk-", getpid(), "-", std::random_device()());
  if (fs::exists("/proc/self/fd", error))
    descriptor = open(path.parent_path().c_str(),
                      O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor >= 0)
    return;
  descriptor =
      open(temporary.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
  check(descriptor >= 0);
  isNamed = true;
}

Replacement::~Replacement() {
  if (descriptor >= 0)
    close(descriptor);
  if (isNamed)
    unlink(temporary.c_str());
}

void Replacement::check(bool succeeded) const {
  if (!succeeded)
    throw FileError("can't be written: " + c10::utils::str_error(errno));
}

void Replacement::append(std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void Replacement::rewind() { check(lseek(descriptor, 0, SEEK_SET) == 0); }

void Replacement::commit() {
  // Waiting for the disk is slow, and only an older file has anything to lose
  // from a power cut.
  if (struct stat old{}; stat(path.c_str(), &old) == 0) {
    fchmod(descriptor, old.st_mode & ACCESSPERMS);
    check(fdatasync(descriptor) == 0);
  }
  if (!isNamed)
    check(linkat(AT_FDCWD, c10::str("/proc/self/fd/", descriptor).c_str(),
                 AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW) == 0);
  isNamed = true;
  check(close(std::exchange(descriptor, -1)) == 0);
  check(std::rename(temporary.c_str(), path.c_str()) == 0);
  isNamed = false;
}

} // namespace husk::runtime
