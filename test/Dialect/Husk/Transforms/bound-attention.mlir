// RUN: husk-opt %s --husk-bound-attention --split-input-file | FileCheck %s

!q = !husk.tensor<1x4x30x16xf16, device "cuda">
!k = !husk.tensor<1x2x9x16xf16, device "cuda">
!u = !husk.tensor<1x2x1x9x16xf16, device "cuda">
!e = !husk.tensor<1x2x2x9x16xf16, strides [288, 144, 0, 16, 1], device "cuda">
!c = !husk.tensor<1x2x2x9x16xf16, device "cuda">
!r = !husk.tensor<1x4x9x16xf16, device "cuda">
!m = !husk.tensor<30x9xf16, device "cuda">
!sums = !husk.tensor<1x4x30xf32, device "cuda">

// CHECK-LABEL: @main
func.func @main(%q: !q, %k: !k, %mask: !m) -> (!q, !q, !q, !sums) {
  %0 = husk.op "aten::unsqueeze"(%k, 2) aliases [0] : (!k) -> !u
  %1 = husk.op "aten::expand"(%0, [1, 2, 2, 9, 16]) aliases [0] : (!u) -> !e
  %2 = husk.op "aten::clone"(%1, 0) : (!e) -> !c
  // CHECK: %[[REPEATED:.*]] = husk.op "aten::_unsafe_view"
  %r = husk.op "aten::_unsafe_view"(%2, [1, 4, 9, 16]) aliases [0] : (!c) -> !r

  // CHECK: husk.attention %arg0, %arg1, %arg1 mask %arg2 :
  %portable = husk.op "aten::scaled_dot_product_attention"(%q, %r, %r, %mask)
      : (!q, !r, !r, !m) -> !q

  // CHECK: cudnn_attention"(%arg0, %arg1, %arg1, %arg2, false) absent [2, 3]
  %cudnn:2 = husk.op "aten::_scaled_dot_product_cudnn_attention"(%q, %r, %r, %mask, false)
      absent [2, 3] : (!q, !r, !r, !m) -> (!q, !sums)

  // This kernel takes no groups.
  // CHECK: efficient_attention"(%arg0, %[[REPEATED]], %[[REPEATED]]
  %efficient:2 = husk.op "aten::_scaled_dot_product_efficient_attention"(%q, %r, %r, %mask, false)
      : (!q, !r, !r, !m) -> (!q, !sums)

  // A backward pass would take these sums.
  // CHECK: flash_attention"(%arg0, %[[REPEATED]], %[[REPEATED]])
  %flash:2 = husk.op "aten::_scaled_dot_product_flash_attention"(%q, %r, %r)
      : (!q, !r, !r) -> (!q, !sums)
  return %portable, %cudnn#0, %efficient#0, %flash#1 : !q, !q, !q, !sums
}

!one = !husk.tensor<1x4x1x16xf16, device "cuda">
!any = !husk.tensor<1x4x1x16xf16, strides [?, ?, ?, ?], device "cuda">
!row = !husk.tensor<1x1x1x9xf16, device "cuda">
!wide = !husk.tensor<1x4x1x9xf16, strides [9, 0, 9, 1], device "cuda">

// For few queries Husk has a kernel, whichever PyTorch has chosen.
// CHECK-LABEL: @decode
func.func @decode(%q: !one, %k: !r, %mask: !row) -> (!one, !one) {
  // CHECK: %[[FIRST:.*]] = husk.attention %arg0, %arg1, %arg1 mask %arg2 :
  %0 = husk.op "aten::expand"(%mask, [1, 4, 1, 9]) aliases [0] : (!row) -> !wide
  %1:2 = husk.op "aten::_scaled_dot_product_efficient_attention"(%q, %k, %k, %0, false)
      : (!one, !r, !r, !wide) -> (!one, !husk.tensor<1x4x0xf32, device "cuda">)

  // It writes its result in the order that is wanted.
  // CHECK: %[[SECOND:.*]] = husk.attention
  // CHECK-NOT: copy_
  %2 = husk.op "aten::scaled_dot_product_attention"(%q, %k, %k) : (!one, !r, !r) -> !any
  %3 = husk.op "aten::empty_like"(%q) : (!one) -> !one
  husk.op "aten::copy_"(%3, %2) writes [0] : (!one, !any) -> ()
  // CHECK: return %[[FIRST]], %[[SECOND]]
  return %1#0, %3 : !one, !one
}

// -----

!q = !husk.tensor<?x2x1x16xf32>
!slots = !husk.tensor<?xi64>
!cache = !husk.tensor<4x2x9x16xi8>
!scales = !husk.tensor<4x2x9x1xf32>
!codes = !husk.tensor<?x2x9x16xi8>
!factors = !husk.tensor<?x2x9x1xf32>
!k = !husk.tensor<?x2x9x16xf32>

// CHECK-LABEL: @in_place
// CHECK: husk.attention %arg0, %arg1, %arg1 at %arg3 times(%arg2, %arg2)
func.func @in_place(%q: !q, %cache: !cache, %scales: !scales, %slots: !slots) -> !q {
  %0 = husk.op "aten::index_select"(%cache, 0, %slots) : (!cache, !slots) -> !codes
  %1 = husk.op "aten::index_select"(%scales, 0, %slots) : (!scales, !slots) -> !factors
  %2 = husk.op "aten::_to_copy"(%0, f32) : (!codes) -> !k
  %3 = husk.op "aten::mul.Tensor"(%2, %1) : (!k, !factors) -> !k
  %4 = husk.op "aten::slice.Tensor"(%3, 0) aliases [0] : (!k) -> !k
  %5 = husk.attention %q, %4, %4 : (!q, !k, !k) -> !q
  return %5 : !q
}

// The cache is no longer what was chosen from it.
// CHECK-LABEL: @written_since
// CHECK: %[[CODES:.*]] = husk.op "aten::index_select"(%arg1
// CHECK: husk.attention %arg0, %[[CODES]], %[[CODES]] times(
func.func @written_since(%q: !q, %cache: !cache, %scales: !scales, %slots: !slots) -> !q {
  %0 = husk.op "aten::index_select"(%cache, 0, %slots) : (!cache, !slots) -> !codes
  %1 = husk.op "aten::index_select"(%scales, 0, %slots) : (!scales, !slots) -> !factors
  husk.op "aten::zero_"(%cache) writes [0] : (!cache) -> ()
  %2 = husk.op "aten::_to_copy"(%0, f32) : (!codes) -> !k
  %3 = husk.op "aten::mul.Tensor"(%2, %1) : (!k, !factors) -> !k
  %4 = husk.attention %q, %3, %3 : (!q, !k, !k) -> !q
  return %4 : !q
}
