// RUN: husk-opt %s --husk-fuse-dequant-matmul --husk-drop-dead-ops --cse --split-input-file | FileCheck %s

!x = !husk.tensor<?x8xf32>
!y = !husk.tensor<?x4xf32>
!q = !husk.tensor<4x8xi8>
!w = !husk.tensor<4x8xf32>
!wt = !husk.tensor<8x4xf32, strides [1, 8]>
!plane = !husk.tensor<4x1xf32>
!row = !husk.tensor<4xf32>

// CHECK-LABEL: @zero_scale_and_bias
// CHECK-SAME: (%[[X:[^:]*]]: {{[^%]*}}%[[Q:[^:]*]]: {{[^%]*}}%[[Z:[^:]*]]: {{[^%]*}}%[[S:[^:]*]]: {{[^%]*}}%[[B:[^:]*]]:
// CHECK-NEXT: %[[W:.*]] = husk.pack 0 @recipe({{.*}}) planes ["scale", "zero"]
// CHECK-NEXT: %[[Y:.*]] = husk.dequant_matmul %[[X]], %[[W]] bias %[[B]]
// CHECK-NEXT: return %[[Y]]
// CHECK: func.func private @recipe
func.func @zero_scale_and_bias(%x: !x, %q: !q {husk.state}, %z: !plane {husk.state},
                               %s: !plane {husk.state}, %b: !row) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  husk.op "aten::sub_.Tensor"(%0, %z) writes [0] : (!w, !plane) -> ()
  %1 = husk.op "aten::mul.Tensor"(%s, %0) : (!plane, !w) -> !w
  %2 = husk.op "aten::t"(%1) aliases [0] : (!w) -> !wt
  %3 = husk.op "aten::addmm"(%b, %x, %2) : (!row, !x, !wt) -> !y
  return %3 : !y
}

// -----

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!w = !husk.tensor<8x4xf32>
!row = !husk.tensor<4xf32>

// CHECK-LABEL: @scale_after_the_product
// CHECK-NEXT: husk.pack 0 @recipe({{.*}}) as #husk.layout<bits = 8, group = 0, scale = f32> planes ["scale"]
// CHECK-SAME: -> !husk.packed<4, 8>
// CHECK-NEXT: %[[Y:.*]] = husk.dequant_matmul
// CHECK-NEXT: return %[[Y]]
module attributes {husk.layouts = [#husk.layout<bits = 8, group = 0, scale = f32>]} {
  func.func @scale_after_the_product(%x: !x, %q: !q {husk.state}, %s: !row {husk.state}) -> !y {
    %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
    %1 = husk.op "aten::mm"(%x, %0) : (!x, !w) -> !y
    %2 = husk.op "aten::mul.Tensor"(%1, %s) : (!y, !row) -> !y
    return %2 : !y
  }
}

// -----

!x = !husk.tensor<8x8xf32>
!q = !husk.tensor<8x8xi8>

// CHECK-LABEL: @products_that_stay
// CHECK-SAME: <NotFixed>
// CHECK-SAME: <TrainedProduct>
// CHECK-SAME: <Written>
// CHECK-NOT: husk.pack
module attributes {husk.layouts = [#husk.obstacle<NotFixed>]} {
  func.func @products_that_stay(%x: !x, %dense: !x {husk.state}, %q: !q {husk.state},
                                %written: !q {husk.state}) -> (!x, !x, !x, !x) {
    %0 = husk.op "aten::mm"(%x, %dense) : (!x, !x) -> !x
    %w = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !x
    %1 = husk.op "aten::mm"(%x, %w) : (!x, !x) -> !x
    %2 = husk.op "aten::mm"(%x, %w) grad : (!x, !x) -> !x
    husk.op "aten::neg_"(%written) writes [0] : (!q) -> ()
    %v = husk.op "aten::_to_copy"(%written, f32) : (!q) -> !x
    %3 = husk.op "aten::mm"(%x, %v) : (!x, !x) -> !x
    return %0, %1, %2, %3 : !x, !x, !x, !x
  }
}

// -----

!x = !husk.tensor<8x8xf32>
!q = !husk.tensor<8x8xi8>

// The weight is decoded in the kernel, and an unused pack goes on watching the weight.
// CHECK-LABEL: @obstacle
// CHECK-SAME: <TooManyValues in Codes>, op = "aten::sin", op_line = "format.py:7"
// CHECK: husk.pack 0 @recipe({{.*}}) despite #husk.obstacle<TooManyValues in Codes>
// CHECK-NEXT: husk.decode
module attributes {husk.layouts = [#husk.obstacle<TooManyValues in Codes>]} {
  func.func @obstacle(%x: !x, %q: !q {husk.state}, %s: !x {husk.state}) -> !x {
    %0 = husk.op "aten::mul.Tensor"(%q, %s) : (!q, !x) -> !x
    %1 = husk.op "aten::sin"(%0) : (!x) -> !x loc("format.py":7:0)
    %2 = husk.op "aten::mm"(%x, %1) : (!x, !x) -> !x
    return %2 : !x
  }
}

// -----

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi64>
!w = !husk.tensor<8x4xf32>
!table = !husk.tensor<16xf32>
!row = !husk.tensor<4xf32>

// A lookup needs no rule: what it gives is the codes.
// CHECK-LABEL: @table
// CHECK: husk.pack 0 {{.*}} planes ["scale"]
// CHECK: func.func private @recipe
// CHECK: %[[VALUES:.*]] = husk.op "aten::index.Tensor"
// CHECK: %[[CODES:.*]] = husk.op "aten::transpose.int"(%[[VALUES]],
// CHECK: return %[[CODES]],
func.func @table(%x: !x, %q: !q {husk.state}, %t: !table {husk.state}, %s: !row {husk.state}) -> !y {
  %0 = husk.op "aten::index.Tensor"(%t, [%q]) : (!table, !q) -> !w
  %1 = husk.op "aten::mul.Tensor"(%0, %s) : (!w, !row) -> !w
  %2 = husk.op "aten::mm"(%x, %1) : (!x, !w) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!w = !husk.tensor<8x4xf32>
!half = !husk.tensor<4x4xf32>
!row = !husk.tensor<4xf32>

// The write is repeated on a buffer of ones, which becomes the scale.
// CHECK-LABEL: @scaled_in_place
// CHECK-NEXT: husk.pack 0 {{.*}} planes ["scale"]
// CHECK-NEXT: husk.dequant_matmul
// CHECK: func.func private @recipe
// CHECK: "aten::fill_.Scalar"(%[[SCALE:.*]], 1.0
// CHECK-NEXT: %[[PART:.*]] = husk.op "aten::slice.Tensor"(%[[SCALE]], 0, 4)
// CHECK-NEXT: "aten::mul_.Tensor"(%[[PART]],
func.func @scaled_in_place(%x: !x, %q: !q {husk.state}, %s: !row {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::slice.Tensor"(%0, 0, 4) aliases [0] : (!w) -> !half
  husk.op "aten::mul_.Tensor"(%1, %s) writes [0] : (!half, !row) -> ()
  %2 = husk.op "aten::mm"(%x, %0) : (!x, !w) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<2x64xbf16>
!y = !husk.tensor<2x16xbf16>
!q = !husk.tensor<16x32xui8>
!planes = !husk.tensor<2x16x2xbf16>

// CHECK-LABEL: @opaque
// CHECK-NEXT: husk.pack 0 {{.*}} planes ["scale", "zero", "offset"] {{.*}} -> !husk.packed<16, 64>
// CHECK-NEXT: husk.dequant_matmul
// CHECK: "husk::unpack_int4"
func.func @opaque(%x: !x, %q: !q {husk.state}, %p: !planes {husk.state}) -> !y {
  %0 = husk.op "aten::_weight_int4pack_mm_for_cpu"(%x, %q, 32, %p) : (!x, !q, !planes) -> !y
  return %0 : !y
}

// -----

!i = !husk.tensor<?xi64>
!y = !husk.tensor<?x8xf32>
!q = !husk.tensor<4x8xi8>
!w = !husk.tensor<4x8xf32>
!plane = !husk.tensor<4x1xf32>

// CHECK-LABEL: @embedding
// CHECK: %[[ROWS:.*]] = husk.dequant_rows
// CHECK: "aten::embedding"{{.*}} ordered : (!husk.tensor<4x1xf32
// CHECK-NEXT: return %[[ROWS]]
func.func @embedding(%i: !i, %q: !q {husk.state}, %s: !plane {husk.state}) -> !y {
  %0 = husk.op "aten::mul.Tensor"(%q, %s) : (!q, !plane) -> !w
  %1 = husk.op "aten::embedding"(%0, %i) : (!w, !i) -> !y
  return %1 : !y
}

// -----

!x = !husk.tensor<2x128xbf16, device "cuda:0">
!y = !husk.tensor<2x16xbf16, device "cuda:0">
!q = !husk.tensor<2x1x32x4xi32, device "cuda:0">
!planes = !husk.tensor<4x16x2xbf16, device "cuda:0">

// On a GPU the operator itself stays at hand, to check the kernel with.
// CHECK-LABEL: @tiles
// CHECK-NEXT: husk.pack 0 {{.*}} unfused @[[UNFUSED:[a-z_0-9]*]] : {{.*}} -> !husk.packed<16, 128, device "cuda:0">
// CHECK-NEXT: husk.dequant_matmul
// CHECK: func.func private @[[UNFUSED]](%arg0: !husk.tensor<?x128xbf16
// CHECK: "aten::_weight_int4pack_mm"
func.func @tiles(%x: !x, %q: !q {husk.state}, %p: !planes {husk.state}) -> !y {
  %0 = husk.op "aten::_weight_int4pack_mm"(%x, %q, 32, %p) : (!x, !q, !planes) -> !y
  return %0 : !y
}
