// RUN: husk-opt %s --split-input-file --husk-optimize | FileCheck %s

// Constants are computed once, unless the caller gets them. Views cancel.

!i = !husk.tensor<8xi64>
!m = !husk.tensor<2x4xi64>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[C:.*]] = husk.op "aten::arange"(8) constant
// CHECK-NEXT: %[[SUM:.*]] = husk.op "aten::add.Tensor"(%arg0, %[[C]]) :
// CHECK-NEXT: husk.op "aten::mul.Tensor"(%[[SUM]], %[[C]]) :
// CHECK-NEXT: husk.op "aten::arange"(8) :
func.func @main(%x: !i) -> (!i, !i) {
  %0 = husk.op "aten::arange"(8) : () -> !i
  %1 = husk.op "aten::add.Tensor"(%x, %0) : (!i, !i) -> !i
  %2 = husk.op "aten::view"(%1, [2, 4]) aliases [0] : (!i) -> !m
  %3 = husk.op "aten::view"(%2, [8]) aliases [0] : (!m) -> !i
  %4 = husk.op "aten::arange"(8) : () -> !i
  %5 = husk.op "aten::mul.Tensor"(%3, %4) : (!i, !i) -> !i
  %6 = husk.op "aten::arange"(8) : () -> !i
  return %5, %6 : !i, !i
}

// -----

// Attention reads repeated heads in place.

!q = !husk.tensor<1x4x3x16xf32>
!k = !husk.tensor<1x2x99x16xf32>
!u = !husk.tensor<1x2x1x99x16xf32>
!e = !husk.tensor<1x2x2x99x16xf32, strides [3168, 1584, 0, 16, 1]>
!c = !husk.tensor<1x2x2x99x16xf32>
!r = !husk.tensor<1x4x99x16xf32>
!m = !husk.tensor<3x99xf32>

// CHECK-LABEL: @main
// CHECK-NEXT: husk.attention %arg0, %arg1, %arg1 mask %arg2 :
func.func @main(%q: !q, %k: !k, %mask: !m) -> !q {
  %0 = husk.op "aten::unsqueeze"(%k, 2) aliases [0] : (!k) -> !u
  %1 = husk.op "aten::expand"(%0, [1, 2, 2, 99, 16]) aliases [0] : (!u) -> !e
  %2 = husk.op "aten::clone"(%1, 0) : (!e) -> !c
  %3 = husk.op "aten::_unsafe_view"(%2, [1, 4, 99, 16]) aliases [0] : (!c) -> !r
  %4:2 = husk.op "aten::_scaled_dot_product_flash_attention_for_cpu"(%q, %3, %3, 0.0 : f64, false, %mask)
      : (!q, !r, !r, !m) -> (!q, !husk.tensor<1x4x3xf32>)
  return %4#0 : !q
}
