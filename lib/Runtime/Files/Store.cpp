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

at::Tensor &Store::getSlot(const std::string &name) {
  return current[name] = saved.at(name);
}

/// On the CPU it takes memory only where it is written, as a cache fills.
static at::Tensor makeZeros(const at::Tensor &like, at::TensorOptions options) {
  constexpr size_t kWorthAMapping = 64 << 10;
  size_t size = like.nbytes();
  void *memory = options.device().is_cpu() && size >= kWorthAMapping
                     ? mmap(nullptr, size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                     : MAP_FAILED;
  if (memory == MAP_FAILED)
    return at::zeros(like.sizes(), options);
  return at::from_blob(
      memory, like.sizes(), [size](void *start) { munmap(start, size); },
      options);
}

void Store::fill(const std::string &name,
                 std::map<const void *, c10::Storage> &copies) {
  const at::Tensor &source = saved.at(name);
  c10::Device device = *home;
  auto options = source.options().device(device);
  if (source.is_meta()) {
    current[name] = makeZeros(source, options);
    return;
  }
  if (device.is_cpu() && !isState(name))
    return;
  // Whole storages are copied, so that views stay views.
  c10::Storage &copy = copies[source.storage().unsafeGetStorageImpl()];
  if (!copy)
    copy = at::empty({0}, at::kByte)
               .set_(source.storage())
               .to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true)
               .storage();
  at::Tensor tensor = at::empty({0}, options)
                          .set_(copy, source.storage_offset(), source.sizes(),
                                source.strides());
  tensor._set_conj(source.is_conj());
  tensor._set_neg(source.is_neg());
  current[name] = tensor;
}

void Store::place(c10::Device device) {
  if (home && home != device)
    throw InputError(c10::str("the program is on ", *home,
                              ", but its inputs are on ", device));
  if (home)
    return;
  c10::InferenceMode normalTensors(false);
  std::map<const void *, c10::Storage> copies;
  home = device;
  try {
    for (const auto &[name, tensor] : current)
      fill(name, copies);
  } catch (...) {
    home.reset();
    throw;
  }
}

void Store::reset() {
  c10::InferenceMode normalTensors(false);
  std::map<const void *, c10::Storage> copies;
  for (const auto &[name, tensor] : current)
    if (home && isState(name))
      fill(name, copies);
}

} // namespace husk::runtime
