// Tensor files and saved programs, for Python.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files.h"
#include "Calls.h"
#include "Graphs.h"
#include "husk/Runtime/Program.h"

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;
using namespace husk::runtime;
using Path = std::filesystem::path;

template <typename Body>
static auto compute(Body body) {
  std::optional<decltype(body())> result;
  husk::python::callRuntime([&] { result.emplace(body()); });
  return std::move(*result);
}

static Loading choose(bool maps) { return maps ? Loading::Map : Loading::Read; }

void husk::python::bindFiles(py::module_ &module) {
  using Metadata = std::map<std::string, std::string>;
  module.def("read_tensors", [](const Path &path, bool maps) {
    TensorFile file =
        compute([&] { return TensorFile::read(path, choose(maps)); });
    return std::pair(std::move(file.tensors), std::move(file.metadata));
  });
  module.def("write_tensors", [](const Path &path, NamedTensors tensors,
                                 Metadata metadata) {
    callRuntime([&] {
      TensorFile{std::move(tensors), std::move(metadata)}.write(path);
    });
  });

  py::class_<ProgramFile>(module, "ProgramFile")
      .def(py::init([](const Path &path, bool maps) {
        return compute([&] { return ProgramFile::read(path, choose(maps)); });
      }))
      .def_static("write",
                  [](const Path &path, std::string_view manifest,
                     NamedTensors tensors) {
                    callRuntime([&] {
                      ProgramFile::write(path, manifest, std::move(tensors));
                    });
                  })
      .def("find_damage",
           [](const ProgramFile &file) {
             return compute([&] { return file.findDamage(); });
           })
      .def_readonly("version", &ProgramFile::version)
      .def_property_readonly(
          "manifest",
          [](const ProgramFile &file) { return py::bytes(file.manifest); })
      .def_readonly("tensors", &ProgramFile::tensors);

  py::class_<Program>(module, "Program")
      .def(py::init(
          [](const Path &path, std::optional<c10::Device> device, bool maps) {
            return compute([&] { return Program(path, device, choose(maps)); });
          }))
      .def_property_readonly("file", &Program::getFile)
      .def("session", &Program::session);

  py::class_<Session>(module, "Session")
      .def("run",
           [](Session &session, const NamedTensors &inputs,
              const std::string &entry, Driver *driver,
              const py::object &record) {
             Graphs::Recorder recorder = toRecorder(record);
             return compute(
                 [&] { return session.run(inputs, entry, driver, recorder); });
           })
      .def("reset",
           [](Session &session) { callRuntime([&] { session.reset(); }); })
      .def("copy",
           [](const Session &session) {
             return compute([&] { return session; });
           })
      .def("truncate",
           [](Session &session, int64_t length, int64_t sequence,
              Driver *driver) {
             callRuntime([&] { session.truncate(length, sequence, driver); });
           })
      .def_property_readonly("lengths", [](const Session &session) {
        return compute([&] { return session.getLengths(); });
      });
}
