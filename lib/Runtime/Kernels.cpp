// Maps generated machine code, and launches it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Kernels.h"
#include "Instruction.h"
#include "Parallel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/error.h>
#include <nlohmann/json.hpp>

#include <atomic>
#include <span>
#include <sys/mman.h>

namespace husk::runtime {

CodeMapping::CodeMapping(std::string_view image,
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

Action decodeAlloc(const Encoded &encoded) {
  auto shape = encoded.fields.at("shape").get<std::vector<int64_t>>();
  TORCH_CHECK(std::cmp_equal(std::ranges::count(shape, -1), encoded.in.size()),
              "an allocation lacks a size");
  return [shape, dtype = decodeDtype(encoded.fields.at("dtype")),
          device = c10::Device(encoded.fields.at("device").get<std::string>()),
          in = encoded.in, out = encoded.out.at(0)](Frame &frame) {
    c10::DimVector sizes(shape.begin(), shape.end());
    auto next = in.begin();
    for (int64_t &size : sizes)
      if (size < 0)
        size = frame[*next++].toInt();
    c10::Device actual = frame.setting.place(device);
    frame[out] = actual.is_cpu()
                     ? at::Tensor(at::detail::empty_cpu(sizes, dtype))
                     : at::empty(sizes, at::dtype(dtype).device(actual));
  };
}

using Words = c10::SmallVector<int64_t, 32>;

/// Threads take pieces that shrink towards the end, so one that runs slower or
/// starts later holds the others up only briefly.
static void launch(CodeMapping::Kernel kernel, const Words &words,
                   int64_t tasks, int64_t grain) {
  grain = std::max<int64_t>(grain, 1);
  int64_t threads = std::min<int64_t>(at::get_num_threads(), tasks / grain);
  std::atomic<int64_t> next = 0;
  auto work = [&](int64_t, int64_t) {
    Words own = words;
    for (int64_t begin = next; begin < tasks; begin = next) {
      int64_t size = threads > 1 ? (tasks - begin) / (2 * threads) : tasks;
      // Kernels take their tasks in pairs.
      size = (std::max(size, grain) + 1) / 2 * 2;
      if (!next.compare_exchange_weak(begin, begin + size))
        continue;
      own[0] = begin;
      own[1] = std::min(begin + size, tasks);
      kernel(own.data());
    }
  };
  threads > 1 ? parallelFor(threads, /*grain=*/1, work) : work(0, 1);
}

Action decodeLaunch(const Encoded &encoded, const CodeMapping &code) {
  TORCH_CHECK(encoded.in.size() >= 2, "a launch lacks its range");
  return [kernel = code.find(encoded.fields.at("kernel")),
          in = encoded.in](Frame &frame) {
    // The first two words are each thread's part of the range.
    Words words = {0, 0};
    c10::SmallVector<at::Tensor, 2> copies;
    for (uint32_t index : std::span(in).subspan(2)) {
      if (frame[index].isInt()) {
        words.push_back(frame[index].toInt());
        continue;
      }
      const at::Tensor *tensor = &frame[index].toTensor();
      if (!isPlainMemory(*tensor))
        tensor =
            &copies.emplace_back(tensor->clone(at::MemoryFormat::Contiguous));
      auto address = reinterpret_cast<intptr_t>(tensor->const_data_ptr());
      words.append({address, address, 0, tensor->numel(), 1});
    }
    launch(kernel, words, frame[in[0]].toInt(), frame[in[1]].toInt());
  };
}

} // namespace husk::runtime
