// The tensors that the entry points of a saved program share.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Store.h"
#include "Machine/Instruction.h"
#include "husk/Runtime/Program.h"
#include "husk/Schema/Buffers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <sys/mman.h>

namespace husk::runtime {

schema::ManifestT readManifest(std::string_view bytes) {
  auto manifest = schema::fromBytes<schema::ManifestT>(bytes);
  if (!manifest)
    throw FileError("is damaged: its manifest is malformed");
  return std::move(*manifest);
}

schema::TensorTypeT describeStored(const at::Tensor &tensor) {
  schema::TensorTypeT type;
  type.dtype = encodeDtype(tensor.scalar_type());
  type.shape = tensor.sizes().vec();
  type.strides = tensor.strides().vec();
  type.is_conj = tensor.is_conj();
  type.is_neg = tensor.is_neg();
  return type;
}

Store::Store(const schema::ManifestT &manifest, const NamedTensors &tensors)
    : saved(tensors), state(manifest.state.begin(), manifest.state.end()) {
  for (const auto &zeros : manifest.zeros)
    saved[zeros->name] =
        at::empty(zeros->type->shape,
                  at::device(at::kMeta).dtype(decodeDtype(zeros->type->dtype)));
}

size_t Store::findSlot(const std::string &name) {
  auto [found, isNew] = numbers.try_emplace(name, placed.size());
  if (isNew)
    placed.push_back(saved.at(name));
  return found->second;
}

/// On the CPU it takes memory only where it is written, as a cache fills.
static at::Tensor makeZeros(int64_t size, c10::Device device) {
  constexpr int64_t kWorthAMapping = 64 << 10;
  void *memory = device.is_cpu() && size >= kWorthAMapping
                     ? mmap(nullptr, size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
  if (memory == MAP_FAILED)
    return at::zeros({size}, at::device(device).dtype(at::kByte));
  // The first token of each head would otherwise take a huge page.
  madvise(memory, size, MADV_NOHUGEPAGE);
  return at::from_blob(
      memory, {size}, [size](void *start) { munmap(start, size); }, at::kByte);
}

/// On the CPU it leaves out the pages that are zeros.
static c10::Storage copyStorage(const c10::Storage &source,
                                c10::Device device) {
  constexpr size_t kPage = 4096;
  static constexpr std::array<char, kPage> kZeros = {};
  at::Tensor bytes =
      at::empty({0}, at::device(source.device()).dtype(at::kByte)).set_(source);
  if (!device.is_cpu())
    return bytes.to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true)
        .storage();
  at::Tensor copy = makeZeros(bytes.numel(), device);
  for (size_t start = 0; start < source.nbytes(); start += kPage) {
    const uint8_t *page = bytes.const_data_ptr<uint8_t>() + start;
    if (size_t size = std::min(kPage, source.nbytes() - start);
        std::memcmp(page, kZeros.data(), size) != 0)
      std::memcpy(copy.mutable_data_ptr<uint8_t>() + start, page, size);
  }
  return copy.storage();
}

/// Replaces the `chosen` slots by copies on `device`. Whole storages are
/// copied, so that views stay views.
static Slots copySlots(Slots slots, const std::vector<size_t> &chosen,
                       c10::Device device) {
  c10::InferenceMode normalTensors(false);
  std::map<const void *, c10::Storage> copies;
  const Slots sources = slots;
  for (size_t number : chosen) {
    const at::Tensor &source = sources[number];
    c10::Storage &copy = copies[source.storage().unsafeGetStorageImpl()];
    if (!copy)
      copy = source.is_meta()
                 ? makeZeros(static_cast<int64_t>(source.nbytes()), device)
                       .storage()
                 : copyStorage(source.storage(), device);
    at::Tensor &tensor = slots[number] =
        at::empty({0}, source.options().device(device))
            .set_(copy, source.storage_offset(), source.sizes(),
                  source.strides());
    tensor._set_conj(source.is_conj());
    tensor._set_neg(source.is_neg());
  }
  return slots;
}

std::vector<size_t> Store::listSlots(bool isState) const {
  std::vector<size_t> found;
  for (const auto &[name, number] : numbers)
    if (state.contains(name) == isState)
      found.push_back(number);
  return found;
}

void Store::place(c10::Device device) {
  std::scoped_lock lock(mutex);
  if (home && home != device)
    throw InputError(c10::str("the program is on ", *home,
                              ", but its inputs are on ", device));
  if (!home && !device.is_cpu())
    placed = copySlots(placed, listSlots(/*isState=*/false), device);
  if (!home)
    home = device;
}

Slots Store::makeSlots(const Slots *source) const {
  return copySlots(source ? *source : placed, listSlots(/*isState=*/true),
                   home.value_or(c10::kCPU));
}

} // namespace husk::runtime
