// Loads and runs a saved program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Program.h"
#include "API/Model.h"
#include "Files/Errors.h"

#include <ATen/Context.h>

namespace husk::runtime {

Model::Model(ProgramFile file, const schema::ManifestT &manifest)
    : file(std::move(file)), isForGPU(manifest.target != "cpu"),
      store(manifest, this->file.tensors) {
  constexpr int64_t kMaxSequences = 1 << 16;
  for (const auto &fields : manifest.entries)
    if (entries.emplace_back(*fields, this->file.tensors, store).context)
      sequences = std::clamp<int64_t>(manifest.sequences, 1, kMaxSequences);
  if (!manifest.lengths.empty())
    lengths = store.findSlot(manifest.lengths);
  for (const std::string &name : manifest.histories)
    histories.push_back(store.findSlot(name));
}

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

static std::shared_ptr<Model> readModel(const ProgramFile &file) {
  return blameFile(file.path, [&] {
    return expectWellFormed([&] {
      return std::make_shared<Model>(file, readManifest(file.manifest));
    });
  });
}

Program::Program(const ProgramFile &file, std::optional<c10::Device> device)
    : Session(readModel(file)) {
  if (device && device->type() != (isForGPU() ? c10::kCUDA : c10::kCPU))
    throw DeviceError(c10::str(file.path.string(), " was compiled for ",
                               isForGPU() ? "a GPU" : "the CPU",
                               ", and can't run on ", *device,
                               "; export it with that target"));
  if (!isForGPU())
    getModel()->store.place(c10::kCPU);
  else if (device)
    getModel()->store.place(checkGPU(*device));
}

const ProgramFile &Program::getFile() const { return getModel()->file; }

bool Program::isForGPU() const { return getModel()->isForGPU; }

std::vector<std::string> Program::getEntryNames() const {
  std::vector<std::string> names(getModel()->entries.size());
  std::ranges::transform(getModel()->entries, names.begin(), &Entry::name);
  return names;
}

const Entry &Model::find(const std::string &name) const {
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
  return getModel()->find(entry).inputs;
}

std::optional<c10::ScalarType>
Program::getAutocast(const std::string &entry) const {
  return getModel()->find(entry).getAutocast();
}

c10::Device Model::place(const std::vector<at::Tensor> &inputs,
                         Driver *driver) {
  c10::Device device = c10::kCPU;
  if (isForGPU && !(driver && driver->isSimulated()))
    device =
        checkGPU(!inputs.empty() && inputs[0].is_cuda() ? inputs[0].device()
                                                        : c10::kCUDA);
  for (const at::Tensor &tensor : inputs)
    if (tensor.device() != device)
      throw InputError(c10::str("the inputs must be on ", device,
                                ", but one is on ", tensor.device()));
  store.place(device);
  return device;
}

} // namespace husk::runtime
