// RUN: husk-opt %s --husk-freeze-weights --split-input-file | FileCheck %s

!x = !husk.tensor<1x8xf32>
!q = !husk.tensor<8x8xi8>
!w = !husk.packed<8, 8>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// CHECK: @main(%arg0: !husk.tensor<1x8xf32>, %arg1: !husk.packed<8, 8> {husk.pack = 3 : i64})
// CHECK-SAME: husk.frozen
// CHECK-NEXT: husk.dequant_matmul %arg0, %arg1
func.func @main(%q: !q, %x: !x) -> !x {
  %w = husk.pack 3 @recipe(%q) as #husk.layout<bits = 8, group = 0> planes [] : (!q) -> !w
  %y = husk.dequant_matmul %x, %w : (!x, !w) -> !x
  return %y : !x
}
