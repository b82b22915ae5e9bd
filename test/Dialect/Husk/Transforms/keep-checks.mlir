// RUN: husk-opt %s --husk-drop-dead-ops=keep-checks | FileCheck %s

!t = !husk.tensor<4xf32>
!i = !husk.tensor<4xi64>

// Eager PyTorch raises for a bad index, whether or not the result is used.
// CHECK-LABEL: @unused_lookup
// CHECK-NEXT: "aten::gather"{{.*}} ordered
// CHECK-NEXT: return
func.func @unused_lookup(%x: !t, %index: !i) {
  %0 = husk.op "aten::gather"(%x, 0, %index) : (!t, !i) -> !t
  %1 = husk.op "aten::sin"(%0) : (!t) -> !t
  return
}
