// A stamp notices every write that goes through PyTorch, and no read.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/StorageWatch.h"

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

using namespace husk::runtime;

namespace {

TEST(StorageStamp, ReadsKeepItCurrent) {
  at::Tensor tensor = at::ones({8});
  StorageStamp stamp(tensor);
  EXPECT_EQ(tensor.mul(2).sum().item<float>(), 16);
  EXPECT_TRUE(stamp.isCurrent(tensor));
}

TEST(StorageStamp, SeesAWriteThatMovesNoVersionCounter) {
  at::Tensor tensor = at::ones({8});
  StorageStamp first(tensor), second(tensor);
  int64_t version = tensor._version();
  tensor.variable_data().select(0, 3).zero_();
  EXPECT_EQ(tensor._version(), version);
  EXPECT_FALSE(first.isCurrent(tensor));
  EXPECT_FALSE(second.isCurrent(tensor));

  // Watching again must not revive the earlier stamps.
  StorageStamp third(tensor);
  EXPECT_TRUE(third.isCurrent(tensor));
  EXPECT_FALSE(first.isCurrent(tensor));
}

#if __has_include(<c10/core/StorageMaterializer.h>)
TEST(StorageStamp, IsNeverCurrentUnderAnotherHook) {
  at::Tensor tensor = at::ones({8});
  tensor.storage().unsafeGetStorageImpl()->set_materializer(
      [](c10::StorageImpl *) {});
  EXPECT_FALSE(StorageStamp(tensor).isCurrent(tensor));
}
#endif

TEST(StorageStamp, DoesNotKeepTheStorageAlive) {
  at::Tensor tensor = at::ones({8});
  auto storage = tensor.storage().getWeakStorageImpl();
  StorageStamp stamp(tensor);
  tensor.reset();
  EXPECT_TRUE(storage.expired());
}

} // namespace
