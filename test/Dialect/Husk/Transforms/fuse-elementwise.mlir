// RUN: husk-opt %s --husk-fuse-elementwise --husk-drop-dead-ops --split-input-file | FileCheck %s

// A norm becomes one map, which reads a slice by its offset.

!x = !husk.tensor<4x64xf32>
!h = !husk.tensor<4x32xf32>
!s = !husk.tensor<4x32xf32, strides [64, 1]>
!r = !husk.tensor<4x1xf32>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[Y:.*]] = husk.map (%arg0) offsets [32]
// CHECK-NEXT: ^bb0(%[[ROW:.*]]: vector<32xf32>):
// CHECK-NEXT: %[[SQUARES:.*]] = arith.mulf %[[ROW]], %[[ROW]]
// CHECK-NEXT: vector.reduction <add>, %[[SQUARES]]
// CHECK: math.sqrt
// CHECK: return %[[Y]]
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
// CHECK-NEXT: husk.map (%arg0, %[[OLD]])
func.func @main(%x: !x) -> !x {
  %0 = husk.op "aten::exp"(%x) : (!x) -> !x
  husk.op "aten::zero_"(%x) writes [0] : (!x) -> ()
  %1 = husk.op "aten::exp"(%x) : (!x) -> !x
  %2 = husk.op "aten::add.Tensor"(%0, %1) : (!x, !x) -> !x
  return %2 : !x
}

// -----

// A softmax is a map on its own, and rounds once.

!x = !husk.tensor<?x64xbf16>

// CHECK-LABEL: @main
// CHECK-NEXT: husk.map (%arg0)
// CHECK: arith.extf
// CHECK-NEXT: vector.reduction <maximumf>
// CHECK: math.exp
// CHECK-NEXT: vector.reduction <add>
// CHECK-NOT: arith.extf
// CHECK: arith.truncf
// CHECK-NEXT: husk.yield
func.func @main(%x: !x) -> !x {
  %0 = husk.op "aten::_softmax"(%x, -1, false) : (!x) -> !x
  return %0 : !x
}

// -----

// Nested concatenations double their pieces, so a map takes only five of these.

// CHECK-LABEL: @main
// CHECK-NEXT: husk.op "aten::cat"
// CHECK-NEXT: husk.map
// CHECK-COUNT-10: vector.insert_strided_slice
// CHECK-NEXT: husk.yield
func.func @main(%x: !husk.tensor<4x8xf32>) -> !husk.tensor<4x512xf32> {
  %0 = husk.op "aten::cat"([%x, %x], -1) : (!husk.tensor<4x8xf32>, !husk.tensor<4x8xf32>) -> !husk.tensor<4x16xf32>
  %1 = husk.op "aten::cat"([%0, %0], -1) : (!husk.tensor<4x16xf32>, !husk.tensor<4x16xf32>) -> !husk.tensor<4x32xf32>
  %2 = husk.op "aten::cat"([%1, %1], -1) : (!husk.tensor<4x32xf32>, !husk.tensor<4x32xf32>) -> !husk.tensor<4x64xf32>
  %3 = husk.op "aten::cat"([%2, %2], -1) : (!husk.tensor<4x64xf32>, !husk.tensor<4x64xf32>) -> !husk.tensor<4x128xf32>
  %4 = husk.op "aten::cat"([%3, %3], -1) : (!husk.tensor<4x128xf32>, !husk.tensor<4x128xf32>) -> !husk.tensor<4x256xf32>
  %5 = husk.op "aten::cat"([%4, %4], -1) : (!husk.tensor<4x256xf32>, !husk.tensor<4x256xf32>) -> !husk.tensor<4x512xf32>
  return %5 : !husk.tensor<4x512xf32>
}

// -----

!x = !husk.tensor<4x64xf32>
!q = !husk.tensor<4x64xi8>

// What a cast does with a float that is out of range is PyTorch's business.
// CHECK-LABEL: @quantization
// CHECK: husk.map
// CHECK: math.roundeven
// CHECK: arith.cmpf olt
// CHECK: arith.cmpf ogt
// CHECK: arith.fptosi {{.*}} to vector<64xi8>
// CHECK: husk.op "aten::_to_copy"
func.func @quantization(%x: !x) -> (!q, !q) {
  %0 = husk.op "aten::round"(%x) : (!x) -> !x
  %1 = husk.op "aten::clamp"(%0, -128, 127) : (!x) -> !x
  %2 = husk.op "aten::_to_copy"(%1, i8) : (!x) -> !q
  %3 = husk.op "aten::clamp"(%x, 0, 255) : (!x) -> !x
  %4 = husk.op "aten::_to_copy"(%3, i8) : (!x) -> !q
  return %2, %4 : !q, !q
}
