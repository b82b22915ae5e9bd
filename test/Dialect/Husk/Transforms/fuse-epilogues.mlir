// RUN: husk-opt %s --husk-fuse-epilogues --split-input-file | FileCheck %s

// A product takes over an activation or a residual, but only from its one user.

!x = !husk.tensor<4x64xf32>
!w = !husk.packed<64, 64>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[A:.*]] = husk.dequant_matmul %arg0, %arg1 then gelu_tanh
// CHECK-NEXT: %[[B:.*]] = husk.dequant_matmul %[[A]], %arg1 bias %arg0
// CHECK-NEXT: %[[C:.*]] = husk.dequant_matmul %[[B]], %arg1 :
// CHECK-NEXT: husk.op "aten::relu"(%[[C]])
func.func @main(%x: !x, %w: !w) -> (!x, !x) {
  %0 = husk.dequant_matmul %x, %w : (!x, !w) -> !x
  %1 = husk.op "aten::gelu"(%0, "tanh") : (!x) -> !x
  %2 = husk.dequant_matmul %1, %w : (!x, !w) -> !x
  %3 = husk.op "aten::add.Tensor"(%x, %2) : (!x, !x) -> !x
  %4 = husk.dequant_matmul %3, %w : (!x, !w) -> !x
  %5 = husk.op "aten::relu"(%4) : (!x) -> !x
  return %4, %5 : !x, !x
}
