// Loads and runs a saved program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Program.h"
#include "Files/Entry.h"
#include "Files/Errors.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <mutex>

namespace husk::runtime {

struct Program::Impl {
  Impl(ProgramFile file, const schema::ManifestT &manifest)
      : file(std::move(file)), isForGPU(manifest.target != "cpu"),
        store(manifest, this->file.tensors) {
    for (const auto &fields : manifest.entries)
      entries.emplace_back(*fields, this->file.tensors, store);
  }

  const Entry &find(const std::string &name) const;
  c10::Device findDevice(const std::vector<at::Tensor> &inputs,
                         Driver *driver) const;

  ProgramFile file;
  bool isForGPU;
  Store store;
  std::vector<Entry> entries;
  std::mutex mutex;
  /// How many tokens the state holds.
  int64_t filled = 0;
};

static c10::Device checkGPU(c10::Device device) {
  Driver::getCUDA();
  if (!at::hasCUDA())
    throw DeviceError(
        "the program is for a GPU, but this PyTorch has no use of one");
  return device.has_index()
             ? device
             : c10::Device(c10::kCUDA,
                           at::detail::getCUDAHooks().getCurrentDevice());
}

Program::Program(const std::filesystem::path &path,
                 std::optional<c10::Device> device, Loading loading)
    : Program(ProgramFile::read(path, loading), device) {}

Program::Program(const ProgramFile &file, std::optional<c10::Device> device) {
  impl = blameFile(file.path, [&] {
    return expectWellFormed([&] {
      return std::make_unique<Impl>(file, readManifest(file.manifest));
    });
  });
  if (device && device->type() != (isForGPU() ? c10::kCUDA : c10::kCPU))
    throw DeviceError(c10::str(file.path.string(), " was compiled for ",
                               isForGPU() ? "a GPU" : "the CPU",
                               ", and can't run on ", *device,
                               "; export it with that target"));
  if (!isForGPU())
    impl->store.place(c10::kCPU);
  else if (device)
    impl->store.place(checkGPU(*device));
}

Program::Program(Program &&) noexcept = default;
Program &Program::operator=(Program &&) noexcept = default;
Program::~Program() = default;

const ProgramFile &Program::getFile() const { return impl->file; }

bool Program::isForGPU() const { return impl->isForGPU; }

std::vector<std::string> Program::getEntryNames() const {
  std::vector<std::string> names(impl->entries.size());
  std::ranges::transform(impl->entries, names.begin(), &Entry::name);
  return names;
}

const Entry &Program::Impl::find(const std::string &name) const {
  std::string names;
  for (const Entry &entry : entries) {
    if (name.empty() || name == entry.name)
      return entry;
    names += (names.empty() ? "" : ", ") + entry.name;
  }
  throw InputError(c10::str("there is no entry point '", name,
                            "'; the program has ", names));
}

const std::vector<Input> &Program::getInputs(const std::string &entry) const {
  return impl->find(entry).inputs;
}

std::optional<c10::ScalarType>
Program::getAutocast(const std::string &entry) const {
  return impl->find(entry).getAutocast();
}

c10::Device Program::Impl::findDevice(const std::vector<at::Tensor> &inputs,
                                      Driver *driver) const {
  c10::Device device = c10::kCPU;
  if (isForGPU && !(driver && driver->isSimulated()))
    device =
        checkGPU(!inputs.empty() && inputs[0].is_cuda() ? inputs[0].device()
                                                        : c10::kCUDA);
  for (const at::Tensor &tensor : inputs)
    if (tensor.device() != device)
      throw InputError(c10::str("the inputs must be on ", device,
                                ", but one is on ", tensor.device()));
  return device;
}

NamedTensors Program::run(const NamedTensors &inputs, const std::string &name,
                          Driver *driver, const Graphs::Recorder &record) {
  c10::NoGradGuard noGradients;
  const Entry &entry = impl->find(name);
  std::vector<at::Tensor> arranged = entry.arrange(inputs);
  std::unique_lock lock(impl->mutex);
  c10::Device device = impl->findDevice(arranged, driver);
  impl->store.place(device);
  if (!impl->store.hasState()) {
    lock.unlock();
    return entry.run(arranged, device.type(), {driver, record});
  }
  int64_t added = entry.context ? arranged.at(0).size(-1) : 0;
  if (entry.context && impl->filled + added > *entry.context)
    throw InputError(c10::str(
        "the context of ", *entry.context, " tokens has ", impl->filled,
        " already, and no room for ", added,
        " more; reset the program, or compile it with a larger --context"));
  NamedTensors outputs = entry.run(arranged, device.type(), {driver, record});
  impl->filled += added;
  return outputs;
}

void Program::reset() {
  std::scoped_lock lock(impl->mutex);
  impl->store.reset();
  // The state now lies elsewhere.
  if (impl->store.hasState())
    std::ranges::for_each(impl->entries, &Entry::forgetGraphs);
  impl->filled = 0;
}

} // namespace husk::runtime
