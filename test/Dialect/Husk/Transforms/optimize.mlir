// RUN: husk-opt %s --split-input-file --husk-optimize | FileCheck %s

// A norm becomes one map, which reads a slice by its offset.

!x = !husk.tensor<4x64xf32>
!h = !husk.tensor<4x32xf32>
!s = !husk.tensor<4x32xf32, strides [64, 1]>
!r = !husk.tensor<4x1xf32>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[Y:.*]] = husk.map @map(%arg0) offsets [32]
// CHECK-NEXT: return %[[Y]]
// CHECK: func.func private @map
// CHECK-NEXT: aten::pow
// CHECK-NEXT: aten::mean
// CHECK-NEXT: aten::rsqrt
// CHECK-NEXT: aten::mul
func.func @main(%x: !x) -> !h {
  %half = husk.op "aten::slice.Tensor"(%x, 1, 32, 64) aliases [0] : (!x) -> !s
  %0 = husk.op "aten::pow.Tensor_Scalar"(%half, 2) : (!s) -> !h
  %1 = husk.op "aten::mean.dim"(%0, [-1], true) : (!h) -> !r
  %2 = husk.op "aten::rsqrt"(%1) : (!r) -> !r
  %3 = husk.op "aten::mul.Tensor"(%half, %2) : (!s, !r) -> !h
  return %3 : !h
}

// -----

// Nothing moves, or is shared, across a write.

!x = !husk.tensor<64xf32>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[OLD:.*]] = husk.op "aten::exp"
// CHECK-NEXT: aten::zero_
// CHECK-NEXT: husk.map @map(%arg0, %[[OLD]])
func.func @main(%x: !x) -> !x {
  %0 = husk.op "aten::exp"(%x) : (!x) -> !x
  husk.op "aten::zero_"(%x) writes [0] : (!x) -> ()
  %1 = husk.op "aten::exp"(%x) : (!x) -> !x
  %2 = husk.op "aten::add.Tensor"(%0, %1) : (!x, !x) -> !x
  return %2 : !x
}

// -----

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
// CHECK-NEXT: husk.op "husk::attend"(%arg0, %arg1, %arg1, %arg2, none)
func.func @main(%q: !q, %k: !k, %mask: !m) -> !q {
  %0 = husk.op "aten::unsqueeze"(%k, 2) aliases [0] : (!k) -> !u
  %1 = husk.op "aten::expand"(%0, [1, 2, 2, 99, 16]) aliases [0] : (!u) -> !e
  %2 = husk.op "aten::clone"(%1, 0) : (!e) -> !c
  %3 = husk.op "aten::_unsafe_view"(%2, [1, 4, 99, 16]) aliases [0] : (!c) -> !r
  %4:2 = husk.op "aten::_scaled_dot_product_flash_attention_for_cpu"(%q, %3, %3, 0.0 : f64, false, %mask)
      : (!q, !r, !r, !m) -> (!q, !husk.tensor<1x4x3xf32>)
  return %4#0 : !q
}
