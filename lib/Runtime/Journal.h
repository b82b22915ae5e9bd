// Takes back the effects of a run that fails.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_JOURNAL_H
#define HUSK_LIB_RUNTIME_JOURNAL_H

#include <ATen/core/ivalue.h>

#include <functional>
#include <string_view>
#include <vector>

namespace husk::runtime {

/// A program holds neither the `try` blocks of its source nor the order of its
/// attribute stores. So only eager PyTorch can fail as eager does, and it needs
/// the state from before the run.
class Journal {
public:
  /// Saves what the operator `name`, given `arguments`, is about to overwrite
  /// in `target`. That costs about as much as the write itself.
  void saveTensor(const at::Tensor &target, std::string_view name,
                  c10::ArrayRef<c10::IValue> arguments);
  /// Saves the state of the CPU's random numbers.
  void saveGenerator();
  /// Notes an effect that has not been saved.
  void commit() { isComplete = false; }

  /// Undoes every effect and returns true, or else does nothing.
  bool rollBack();

private:
  std::vector<std::function<void()>> steps;
  bool isComplete = true, hasGenerator = false;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_JOURNAL_H
