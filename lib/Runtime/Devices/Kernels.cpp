// Maps generated machine code, and launches it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/Kernels.h"
#include "Devices/Parallel.h"
#include "Machine/Instruction.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/error.h>

#include <atomic>
#include <span>
#include <sys/mman.h>

namespace husk::runtime {

CodeMapping::CodeMapping(std::span<const uint8_t> image,
                         std::map<std::string, size_t> entries)
    : size(image.size()), entries(std::move(entries)) {
  if (image.empty())
    return;
  void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(memory != MAP_FAILED,
              "cannot map memory for kernels: ", c10::utils::str_error(errno));
  start = static_cast<char *>(memory);
  std::ranges::copy(image, start);
  __builtin___clear_cache(start, start + size);
  if (mprotect(start, size, PROT_READ | PROT_EXEC) != 0) {
    std::string reason = c10::utils::str_error(errno);
    munmap(start, size);
    TORCH_CHECK(false, "cannot make kernels executable: ", reason);
  }
}

CodeMapping::~CodeMapping() {
  if (start)
    munmap(start, size);
}

CodeMapping::Kernel CodeMapping::find(const std::string &name) const {
  auto found = entries.find(name);
  TORCH_CHECK(found != entries.end() && found->second < size,
              "the program has no kernel ", name);
  return reinterpret_cast<Kernel>(start + found->second);
}

/// The C library gives large blocks back to the system, and fresh pages cost a
/// prompt a sixth of its time. So each layer takes those of the one before.
static at::Tensor allocateOnCPU(Frame &frame, c10::IntArrayRef sizes,
                                c10::ScalarType dtype) {
  constexpr size_t kLarge = 1 << 18;
  // More than a layer has. It bounds a program whose sizes never repeat.
  constexpr int64_t kMaxSpare = 16;
  size_t bytes = at::detail::computeStorageNbytesContiguous(
      sizes, c10::elementSize(dtype));
  if (bytes < kLarge)
    return at::detail::empty_cpu(sizes, dtype);
  std::vector<c10::Storage> &large = frame.large;
  auto found = std::ranges::find_if(large, [&](const c10::Storage &own) {
    return own.unique() && own.nbytes() == bytes;
  });
  if (found == large.end()) {
    if (std::ranges::count_if(large, &c10::Storage::unique) >= kMaxSpare)
      large.erase(std::ranges::find_if(large, &c10::Storage::unique));
    at::Tensor fresh = at::detail::empty_cpu(sizes, dtype);
    large.push_back(fresh.storage());
    return fresh;
  }
  at::Tensor reused = at::detail::empty_cpu({0}, dtype);
  reused.unsafeGetTensorImpl()->set_storage_keep_dtype(*found);
  reused.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return reused;
}

Action decodeAlloc(const Encoded &encoded) {
  const schema::AllocT &own = *encoded.action.AsAlloc();
  const std::vector<int64_t> &shape = own.type->shape;
  TORCH_CHECK(
      std::cmp_equal(std::ranges::count(shape, -1), encoded.operands.size()),
      "an allocation lacks a size");
  auto allocate = [shape, dtype = decodeDtype(own.type->dtype),
                   device = c10::Device(own.type->device),
                   in = encoded.operands](Frame &frame) {
    c10::DimVector sizes(shape.begin(), shape.end());
    auto next = in.begin();
    for (int64_t &size : sizes)
      if (size < 0)
        size = frame[*next++].toInt();
    c10::Device actual = frame.context.place(device);
    return actual.is_cpu() ? allocateOnCPU(frame, sizes, dtype)
                           : at::empty(sizes, at::dtype(dtype).device(actual));
  };
  uint32_t out = encoded.results.at(0);
  if (own.buffer == 0)
    return [=](Frame &frame) { frame[out] = allocate(frame); };
  return [=, number = own.buffer - 1](Frame &frame) {
    if (frame.buffers.size() <= number)
      frame.buffers.resize(number + 1);
    at::Tensor &buffer = frame.buffers[number];
    if (!buffer.defined()) {
      c10::InferenceMode normalTensors(false);
      buffer = allocate(frame);
    }
    frame[out] = buffer;
  };
}

using Words = c10::SmallVector<int64_t, 96>;

namespace {
struct Job {
  CodeMapping::Kernel kernel;
  int64_t tasks, grain;
  /// The first two are each thread's part of the range.
  Words words = {0, 0};
};
} // namespace

/// The tasks of all jobs form one range. Each piece of it starts with cold
/// streams, so a thread first takes three quarters of its share at once. The
/// rest goes in pieces that shrink, so one that runs slower or starts later
/// holds the others up only briefly.
static void launch(std::span<const Job> jobs) {
  int64_t total = 0, pieces = 0;
  for (const Job &job : jobs) {
    total += job.tasks;
    pieces += job.tasks / std::max<int64_t>(job.grain, 1);
  }
  int64_t threads = std::clamp<int64_t>(pieces, 1, at::get_num_threads());
  int64_t large = threads > 1 ? total * 3 / (4 * threads) : total;
  std::atomic<int64_t> next = 0;
  auto work = [&](int64_t, int64_t) {
    int64_t first = 0;
    for (const Job &job : jobs) {
      Words own = job.words;
      int64_t end = first + job.tasks;
      for (int64_t begin = next; begin < end; begin = next) {
        int64_t size = 2 * begin < large * (2 * threads - 1)
                           ? large
                           : (total - begin) / threads;
        // Kernels take their tasks in pairs.
        size = (std::max({size, job.grain, int64_t(1)}) + 1) / 2 * 2;
        size = std::min(size, end - begin);
        if (!next.compare_exchange_weak(begin, begin + size))
          continue;
        own[0] = begin - first;
        own[1] = own[0] + size;
        job.kernel(own.data());
      }
      first = end;
    }
  };
  threads > 1 ? parallelFor(threads, /*grain=*/1, work) : work(0, 1);
}

/// The words for a memref of `tensor`, from its element number `offset` on.
static void appendMemory(Words &words, const at::Tensor &tensor,
                         int64_t offset) {
  intptr_t address = reinterpret_cast<intptr_t>(tensor.const_data_ptr()) +
                     offset * tensor.element_size();
  words.append({address, address, 0, tensor.numel(), 1});
}

Action decodeLaunches(const std::vector<const Encoded *> &together,
                      const CodeMapping &code) {
  std::vector<std::pair<CodeMapping::Kernel, Registers>> launches;
  for (const Encoded *encoded : together) {
    TORCH_CHECK(encoded->operands.size() >= 2, "a launch lacks its range");
    launches.emplace_back(code.find(encoded->action.AsLaunch()->kernel),
                          encoded->operands);
  }
  return [launches](Frame &frame) {
    c10::SmallVector<Job, 3> jobs;
    c10::SmallVector<at::Tensor, 2> copies;
    for (const auto &[kernel, in] : launches) {
      Words &words = jobs.emplace_back(Job{kernel, frame[in[0]].toInt(),
                                           frame[in[1]].toInt()})
                         .words;
      for (uint32_t index : std::span(in).subspan(2)) {
        if (frame[index].isInt()) {
          words.push_back(frame[index].toInt());
          continue;
        }
        const at::Tensor *tensor = &frame[index].toTensor();
        if (!isPlainMemory(*tensor))
          tensor =
              &copies.emplace_back(tensor->clone(at::MemoryFormat::Contiguous));
        appendMemory(words, *tensor, 0);
      }
    }
    launch({jobs.data(), jobs.size()});
  };
}

namespace {
/// How a `husk.map_launch` looks at an operand.
struct MapOperand {
  uint32_t source;
  /// If negative, it is used as it is.
  int64_t offset;
  std::vector<int64_t> shape, strides;
};
} // namespace

Action decodeMapLaunch(const Encoded &encoded, const CodeMapping &code) {
  // The elements that are worth waking another thread for.
  constexpr int64_t kGrain = 8192;
  std::vector<MapOperand> operands;
  const schema::MapLaunchT &own = *encoded.action.AsMapLaunch();
  operands.reserve(own.views.size() + 1);
  for (const auto &view : own.views)
    operands.push_back({encoded.operands.at(operands.size()),
                        own.offsets.at(operands.size()), view->shape,
                        view->strides});
  operands.push_back({encoded.operands.at(operands.size()), -1, {}, {}});
  return [kernel = code.find(own.kernel), operands](Frame &frame) {
    const at::Tensor &output = frame[operands.back().source].toTensor();
    c10::IntArrayRef leading = output.sizes().slice(0, output.dim() - 1);
    Job job{kernel, c10::multiply_integers(leading), kGrain / output.size(-1)};
    Words &words = job.words, memories;
    words.append(leading.begin(), leading.end());
    c10::SmallVector<at::Tensor, 2> copies;
    for (const MapOperand &operand : operands) {
      const at::Tensor *tensor = &frame[operand.source].toTensor();
      bool isView = operand.offset >= 0;
      if (!isPlainMemory(*tensor) &&
          (isView || tensor->is_neg() || tensor->_is_zerotensor() ||
           (tensor->size(-1) > 1 && tensor->stride(-1) != 1)))
        tensor =
            &copies.emplace_back(tensor->clone(at::MemoryFormat::Contiguous));
      c10::IntArrayRef sizes =
          isView ? c10::IntArrayRef(operand.shape) : tensor->sizes();
      c10::IntArrayRef strides =
          isView ? c10::IntArrayRef(operand.strides) : tensor->strides();
      int64_t dim = std::ssize(sizes) - output.dim();
      for (int64_t size : leading) {
        bool isBroadcast = dim < 0 || sizes[dim] == 1;
        TORCH_CHECK(isBroadcast || sizes[dim] == size, "sizes ", sizes,
                    " can't be broadcast to ", output.sizes());
        words.push_back(isBroadcast ? 0 : strides[dim]);
        ++dim;
      }
      appendMemory(memories, *tensor, isView ? operand.offset : 0);
    }
    words.append(memories.begin(), memories.end());
    launch({&job, 1});
  };
}

} // namespace husk::runtime
