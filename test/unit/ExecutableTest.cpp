// The runtime runs a program without Python, and refuses a damaged one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Executable.h"
#include "Files/Version1.h"

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

using namespace husk::runtime;

namespace {

/// Doubles a vector of three elements in place, and returns its sum. It is in
/// the text of version 1.
std::string makeProgram() {
  std::string main = R"({"kernels": {}, "gpu_kernels": {}, "functions": {},
    "architecture": "", "features": [], "main": {
    "registers": 5, "arguments": 1, "written": [0], "packs": [], "results": [4],
    "prologue": [
      {"op": "husk.extent", "dim": 0, "stride": false, "in": [0], "out": [1], "free": []},
      {"op": "arith.constant", "value": 3, "in": [], "out": [2], "free": []},
      {"op": "arith.cmpi", "predicate": "eq", "in": [1, 2], "out": [3], "free": []},
      {"op": "husk.assume", "message": "three", "in": [3], "out": [], "free": []}],
    "body": [
      {"op": "husk.op", "schema": "aten::mul_.Tensor", "autograd": "track",
       "arguments": [{"operand": true}, 2], "in": [0], "out": [], "free": []},
      {"op": "husk.op", "schema": "aten::sum", "autograd": "skip",
       "arguments": [{"operand": true}], "in": [0], "out": [4], "free": [0]}]}})";
  std::erase(main, '\n');
  return "\n" + main + "\n";
}

std::string loadEdited(const std::string &from, const std::string &to) {
  std::string program = makeProgram();
  program.replace(program.find(from), from.size(), to);
  try {
    Executable executable(translateCode(program));
  } catch (const c10::Error &error) {
    return error.what_without_backtrace();
  }
  return "loaded";
}

TEST(Executable, Runs) {
  at::Tensor x = at::ones({3});
  int64_t version = x._version();
  EXPECT_EQ(Executable(translateCode(makeProgram()))
                .run({x})
                .at(0)
                .toTensor()
                .item<float>(),
            6);
  EXPECT_EQ(x._version(), version + 1);
}

TEST(Executable, DeclinesOtherSizesBeforeAnyEffect) {
  at::Tensor x = at::ones({4});
  EXPECT_THROW(Executable(translateCode(makeProgram())).run({x}),
               NotApplicable);
  EXPECT_TRUE(x.equal(at::ones({4})));
}

TEST(Executable, NamesWhatIsWrongWithAProgram) {
  EXPECT_EQ(loadEdited("}}\n", ""), "the program is cut short");
  EXPECT_EQ(loadEdited("\"out\": [4]", "\"out\": [9]"),
            "the program has no register 9");
  EXPECT_EQ(loadEdited("arith.cmpi\", \"predicate\": \"eq", "arith.remsi"),
            "version 1 has nothing called 'arith.remsi'");
  EXPECT_THROW(Executable{makeProgram()}, c10::Error);
  EXPECT_NE(loadEdited("aten::sum", "aten::absent").find("aten::absent"),
            std::string::npos);
}

} // namespace
