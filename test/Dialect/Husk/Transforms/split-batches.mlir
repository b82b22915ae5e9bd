// RUN: husk-opt %s --husk-split-batches | FileCheck %s
// RUN: husk-opt %s --husk-split-batches=max-batch=1 | FileCheck %s --check-prefix=LIMITED

!x = !husk.tensor<2x?x8xf32>
!y = !husk.tensor<2x?x4xf32>
!q = !husk.tensor<2x8x4xi8>
!w = !husk.tensor<2x8x4xf32>

// LIMITED-NOT: "aten::mm"

// CHECK-LABEL: @experts
// CHECK: %[[FIRST:.*]] = husk.op "aten::mm"
// CHECK: %[[SECOND:.*]] = husk.op "aten::mm"
// CHECK: %[[Y:.*]] = husk.op "aten::stack"([%[[FIRST]], %[[SECOND]]])
// CHECK: return %[[Y]]
func.func @experts(%x: !x, %q: !q {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::bmm"(%x, %0) : (!x, !w) -> !y
  return %1 : !y
}

// CHECK-LABEL: @dense
// CHECK-NEXT: "aten::bmm"
func.func @dense(%x: !x, %w: !w {husk.state}) -> !y {
  %0 = husk.op "aten::bmm"(%x, %w) : (!x, !w) -> !y
  return %0 : !y
}
