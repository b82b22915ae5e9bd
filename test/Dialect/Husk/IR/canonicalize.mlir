// RUN: husk-opt %s --canonicalize --cse --split-input-file | FileCheck %s

!x = !husk.tensor<?x8xf32>

// CHECK-LABEL: @known_sizes
// CHECK-NEXT: %[[EIGHT:.*]] = arith.constant 8
// CHECK-NEXT: %[[ROWS:.*]] = husk.extent %arg0[0]
// CHECK-NEXT: return %[[ROWS]], %[[ROWS]], %[[EIGHT]]
func.func @known_sizes(%x: !x) -> (i64, i64, i64) {
  %rows = husk.extent %x[0] : !x
  %again = husk.extent %x[0] : !x
  %columns = husk.extent %x[1] : !x
  %step = husk.extent stride %x[1] : !x
  %holds = arith.cmpi slt, %step, %columns : i64
  husk.assume %holds, "its step is within a row"
  return %rows, %again, %columns : i64, i64, i64
}

// -----

!x = !husk.tensor<4x8xf32>
!t = !husk.tensor<8x4xf32, strides [1, 8]>

// The caller gets a tensor of its own, so only the reader skips the views.
// CHECK-LABEL: @views_cancel
// CHECK: %[[BACK:.*]] = husk.op "aten::transpose.int"
// CHECK-NEXT: %[[Y:.*]] = husk.op "aten::exp"(%arg0)
// CHECK-NEXT: return %[[Y]], %[[BACK]]
func.func @views_cancel(%x: !x) -> (!x, !x) {
  %t = husk.op "aten::t"(%x) aliases [0] : (!x) -> !t
  %back = husk.op "aten::transpose.int"(%t, 0, 1) aliases [0] : (!t) -> !x
  %y = husk.op "aten::exp"(%back) : (!x) -> !x
  return %y, %back : !x, !x
}

// CHECK-LABEL: @layout_changes
// CHECK: %[[VIEW:.*]] = husk.op "aten::alias"
// CHECK: husk.op "aten::exp"(%[[VIEW]])
// CHECK: husk.extent
func.func @layout_changes(%x: !x) -> (!x, i64) {
  %view = husk.op "aten::alias"(%x) aliases [0] : (!x) -> !x
  husk.op "aten::t_"(%x) writes [0] : (!x) -> ()
  %y = husk.op "aten::exp"(%view) : (!x) -> !x
  %rows = husk.extent %x[0] : !x
  return %y, %rows : !x, i64
}

// CHECK-LABEL: @views_merge
// CHECK-NEXT: husk.op "aten::view"(%arg0, [2, 16])
// CHECK-NEXT: return
func.func @views_merge(%x: !x) -> !husk.tensor<2x16xf32> {
  %0 = husk.op "aten::view"(%x, [32]) aliases [0] : (!x) -> !husk.tensor<32xf32>
  %1 = husk.op "aten::view"(%0, [2, 16]) aliases [0] : (!husk.tensor<32xf32>) -> !husk.tensor<2x16xf32>
  return %1 : !husk.tensor<2x16xf32>
}
