// RUN: husk-opt %s --husk-collapse-views --split-input-file | FileCheck %s

!x = !husk.tensor<4x8xf32>
!t = !husk.tensor<8x4xf32, strides [1, 8]>
!f = !husk.tensor<32xf32>

// CHECK-LABEL: @main
// CHECK: %[[Y:.*]] = husk.op "aten::exp"
// CHECK: %[[FLAT:.*]] = husk.op "aten::view"(%[[Y]], [32])
// CHECK: husk.op "aten::neg"(%[[FLAT]])
func.func @main(%x: !x) -> !f {
  %y = husk.op "aten::exp"(%x) : (!x) -> !x
  %0 = husk.op "aten::alias"(%y) aliases [0] : (!x) -> !x
  %1 = husk.op "aten::t"(%0) aliases [0] : (!x) -> !t
  %2 = husk.op "aten::t"(%1) aliases [0] : (!t) -> !x
  %3 = husk.op "aten::view"(%2, [32]) aliases [0] : (!x) -> !f
  %4 = husk.op "aten::neg"(%3) : (!f) -> !f
  return %4 : !f
}
