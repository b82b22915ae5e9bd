// RUN: husk-opt %s --husk-normalize-integer-products | FileCheck %s

!u = !husk.tensor<?x8xui8>
!x = !husk.tensor<?x8xi8>
!w = !husk.tensor<8x4xi8>
!s = !husk.tensor<4xi32>
!y = !husk.tensor<?x4xi32>

// CHECK-LABEL: @unsigned
// CHECK: %[[FLIPPED:.*]] = husk.op "aten::bitwise_xor.Scalar"(%arg0, 128)
// CHECK-NEXT: %[[X:.*]] = husk.op "aten::_to_copy"(%[[FLIPPED]], i8)
// CHECK-NEXT: %[[Y:.*]] = husk.op "aten::_int_mm"(%[[X]], %arg1)
// CHECK-NEXT: %[[ONES:.*]] = husk.op "aten::ones"([1, 8], i8)
// CHECK-NEXT: %[[ROW:.*]] = husk.op "aten::_int_mm"(%[[ONES]], %arg1)
// CHECK-NEXT: %[[SUMS:.*]] = husk.op "aten::reshape"(%[[ROW]], [4])
// CHECK-NEXT: %[[TOTAL:.*]] = husk.op "aten::add.Tensor"(%[[Y]], %[[SUMS]], 128)
// CHECK-NEXT: return %[[TOTAL]]
func.func @unsigned(%u: !u, %w: !w {husk.state}) -> !y {
  %y = husk.op "aten::_int_mm"(%u, %w) : (!u, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @shifted_before
// CHECK: husk.op "aten::_int_mm"(%arg0, %arg1)
func.func @shifted_before(%x: !x, %w: !w {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%x, i32) : (!x) -> !husk.tensor<?x8xi32>
  %1 = husk.op "aten::add.Tensor"(%0, 128) : (!husk.tensor<?x8xi32>) -> !husk.tensor<?x8xi32>
  %u = husk.op "aten::_to_copy"(%1, ui8) : (!husk.tensor<?x8xi32>) -> !u
  %y = husk.op "aten::_int_mm"(%u, %w) : (!u, !w) -> !y
  return %y : !y
}

// CHECK-LABEL: @compensated
// CHECK: %[[Y:.*]] = husk.op "aten::_int_mm"
// CHECK-NEXT: return %[[Y]]
func.func @compensated(%u: !u, %w: !w {husk.state}) -> !y {
  %y = husk.op "aten::_int_mm"(%u, %w) : (!u, !w) -> !y
  %0 = husk.op "aten::sum.dim_IntList"(%w, [0], false, i32) : (!w) -> !s
  %1 = husk.op "aten::mul.Tensor"(%0, 128) : (!s) -> !s
  husk.op "aten::sub_.Tensor"(%y, %1) writes [0] : (!y, !s) -> ()
  return %y : !y
}

// CHECK-LABEL: @compensated_for_another_weight
// CHECK: "aten::add.Tensor"
// CHECK: "aten::sum.dim_IntList"(%arg2
// CHECK: "aten::sub.Tensor"
func.func @compensated_for_another_weight(%u: !u, %w: !w {husk.state}, %v: !w {husk.state}) -> !y {
  %y = husk.op "aten::_int_mm"(%u, %w) : (!u, !w) -> !y
  %0 = husk.op "aten::sum.dim_IntList"(%v, [0], false, i32) : (!w) -> !s
  %1 = husk.op "aten::mul.Tensor"(%0, 128) : (!s) -> !s
  %2 = husk.op "aten::sub.Tensor"(%y, %1) : (!y, !s) -> !y
  return %2 : !y
}

// CHECK-LABEL: @sums_that_wrap
// CHECK: "aten::sum.dim_IntList"
func.func @sums_that_wrap(%x: !x, %w: !w {husk.state}) -> (!y, !husk.tensor<4xi8>) {
  %y = husk.op "aten::_int_mm"(%x, %w) : (!x, !w) -> !y
  %0 = husk.op "aten::sum.dim_IntList"(%w, [0], false, i8) : (!w) -> !husk.tensor<4xi8>
  return %y, %0 : !y, !husk.tensor<4xi8>
}
