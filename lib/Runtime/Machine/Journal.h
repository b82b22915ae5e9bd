// Takes back the effects of a run that fails.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_JOURNAL_H
#define HUSK_LIB_RUNTIME_MACHINE_JOURNAL_H

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <string_view>
#include <vector>

namespace husk::runtime {

/// For the operators that the runtime calls on its own account.
[[nodiscard]] inline c10::impl::ExcludeDispatchKeyGuard belowAutograd() {
  return {c10::autocast_dispatch_keyset |
          c10::autograd_dispatch_keyset_with_ADInplaceOrView};
}

/// A program holds neither the `try` blocks of its source nor the order of its
/// attribute stores. So only eager PyTorch can fail as eager does, and it needs
/// the state from before the run.
class Journal {
public:
  /// Saves what the operator `name`, given `arguments`, is about to overwrite
  /// in `target`. That costs about as much as the write itself.
  void saveTensor(const at::Tensor &target, std::string_view name,
                  c10::ArrayRef<c10::IValue> arguments);
  /// Saves the state of that device's random numbers.
  void saveGenerator(c10::Device device);
  /// Notes an effect that has not been saved. One that is not `declared` is
  /// only what a custom operator might do in spite of its schema.
  void commit(bool declared) {
    isComplete = false;
    hasDeclaredEffect |= declared;
  }
  /// Takes custom operators at their word, for a failure that eager does not
  /// have.
  void trustSchemas() { isComplete = !hasDeclaredEffect; }

  /// Undoes every effect and returns true, or else does nothing.
  bool rollBack();

private:
  std::vector<std::function<void()>> steps;
  std::vector<c10::Device> savedGenerators;
  bool isComplete = true, hasDeclaredEffect = false;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_JOURNAL_H
