// RUN: husk-opt %s --husk-share-values --split-input-file | FileCheck %s

!x = !husk.tensor<8xf32>

// A write in a branch ends the sharing as any other does.
// CHECK-LABEL: @main
// CHECK-NEXT: %[[A:.*]] = husk.op "aten::exp"
// CHECK-NEXT: husk.op "aten::mul.Tensor"(%[[A]], %[[A]])
// CHECK: husk.op "aten::exp"
// CHECK-NEXT: husk.op "aten::ones"([8]) constant
func.func @main(%x: !x, %clears: i1) -> (!x, !x) {
  %0 = husk.op "aten::exp"(%x) : (!x) -> !x
  %1 = husk.op "aten::exp"(%x) : (!x) -> !x
  %2 = husk.op "aten::mul.Tensor"(%0, %1) : (!x, !x) -> !x
  scf.if %clears {
    husk.op "aten::zero_"(%x) writes [0] : (!x) -> ()
  }
  %3 = husk.op "aten::exp"(%x) : (!x) -> !x
  %4 = husk.op "aten::ones"([8]) : () -> !x
  %5 = husk.op "aten::add.Tensor"(%3, %4) : (!x, !x) -> !x
  return %2, %5 : !x, !x
}
