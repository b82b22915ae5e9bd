// Keeps the machine code of single kernels between runs of the compiler.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "KernelCache.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SHA256.h"
#include "llvm/Support/raw_ostream.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

using namespace llvm;
using namespace husk;

static std::string hashBoth(StringRef first, StringRef second) {
  SHA256 hash;
  hash.update(first);
  hash.update(second);
  return toStringRef(hash.final()).str();
}

KernelCache::KernelCache(StringRef given, StringRef processor) {
  sys::fs::file_status compiler;
  if (sys::fs::status(sys::fs::getMainExecutable("", nullptr), compiler))
    return;
  folder = given;
  raw_string_ostream(salt)
      << compiler.getSize() << ' '
      << compiler.getLastModificationTime().time_since_epoch().count() << ' '
      << processor << '\n';
}

std::string KernelCache::identify(StringRef text) const {
  return toHex(hashBoth(salt, text), /*LowerCase=*/true);
}

std::optional<std::string> KernelCache::load(StringRef key) const {
  std::string path = (folder + "/" + key).str();
  int file = folder.empty() ? -1 : open(path.c_str(), O_RDONLY | O_NONBLOCK);
  if (file < 0)
    return {};
  scope_exit closing([&] { close(file); });
  // Entries hold machine code, so another user's are not to be run.
  struct stat status{};
  if (fstat(file, &status) != 0 || status.st_uid != geteuid())
    return {};
  auto buffer = MemoryBuffer::getOpenFile(file, path, status.st_size,
                                          /*RequiresNullTerminator=*/false,
                                          /*IsVolatile=*/true);
  constexpr size_t kChecksumBytes = 32;
  StringRef data = buffer ? (*buffer)->getBuffer() : "";
  StringRef content = data.substr(kChecksumBytes);
  if (data.take_front(kChecksumBytes) != hashBoth(key, content))
    return {};
  futimens(file, nullptr);
  return content.str();
}

void KernelCache::store(StringRef key, StringRef content) const {
  std::string temporary = folder + "/.partial-XXXXXX";
  int file = folder.empty() ? -1 : mkstemp(temporary.data());
  if (file < 0)
    return;
  raw_fd_ostream stream(file, /*shouldClose=*/true);
  stream << hashBoth(key, content) << content;
  stream.close();
  if (stream.has_error() || sys::fs::rename(temporary, folder + "/" + key))
    unlink(temporary.c_str());
  stream.clear_error();
}
