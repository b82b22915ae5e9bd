// Links an object file into one flat, position-independent image.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Stages.h"
#include "llvm/ExecutionEngine/RuntimeDyld.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;
using namespace husk;

namespace {

/// Lays all sections out in one buffer. The code refers to its constants only
/// by their distance, so the buffer works wherever it is copied.
class FlatMemory final : public RuntimeDyld::MemoryManager {
public:
  explicit FlatMemory(size_t capacity)
      : buffer(WritableMemoryBuffer::getNewUninitMemBuffer(capacity, "",
                                                           Align(kPageBytes))) {
    std::fill_n(buffer->getBufferStart(), capacity, 0);
  }

  StringRef getBytes() const { return {buffer->getBufferStart(), used}; }

  uint8_t *allocateCodeSection(uintptr_t size, unsigned alignment, unsigned,
                               StringRef) override {
    size_t start = alignTo(used, std::max(alignment, 1U));
    if (start + size > buffer->getBufferSize())
      return nullptr;
    used = start + size;
    return reinterpret_cast<uint8_t *>(buffer->getBufferStart() + start);
  }
  uint8_t *allocateDataSection(uintptr_t size, unsigned alignment, unsigned id,
                               StringRef name, bool) override {
    return allocateCodeSection(size, alignment, id, name);
  }
  void registerEHFrames(uint8_t *, uint64_t, size_t) override {}
  void deregisterEHFrames() override {}
  bool finalizeMemory(std::string *) override { return false; }

  static constexpr size_t kPageBytes = 4096;

private:
  std::unique_ptr<WritableMemoryBuffer> buffer;
  size_t used = 0;
};

/// Nothing is imported, so nothing is ever looked up.
struct NoImports final : LegacyJITSymbolResolver {
  JITSymbol findSymbol(const std::string &) override { return nullptr; }
  JITSymbol findSymbolInLogicalDylib(const std::string &) override {
    return nullptr;
  }
};

} // namespace

static Error checkNoImports(const object::ObjectFile &file) {
  for (const object::SymbolRef &symbol : file.symbols()) {
    Expected<uint32_t> flags = symbol.getFlags();
    if (!flags)
      return flags.takeError();
    Expected<StringRef> name = symbol.getName();
    if (!name)
      return name.takeError();
    if (*flags & object::SymbolRef::SF_Undefined)
      return createStringError("the processor lacks an instruction, for which "
                               "LLVM would call " +
                               *name);
  }
  return Error::success();
}

Expected<CodeImage> husk::linkImage(StringRef object,
                                    ArrayRef<std::string> entries) {
  auto file =
      object::ObjectFile::createObjectFile(MemoryBufferRef(object, "kernels"));
  if (!file)
    return file.takeError();
  if (Error error = checkNoImports(**file))
    return error;

  // The linker reserves room for stubs that it may not use.
  FlatMemory memory(4 * object.size() + FlatMemory::kPageBytes);
  NoImports resolver;
  RuntimeDyld linker(memory, resolver);
  linker.loadObject(**file);
  linker.resolveRelocations();
  if (linker.hasError())
    return createStringError(linker.getErrorString());

  CodeImage image;
  image.bytes = memory.getBytes();
  for (const std::string &name : entries)
    image.entries[name] =
        static_cast<const char *>(linker.getSymbolLocalAddress(name)) -
        memory.getBytes().data();
  return image;
}
