// RUN: husk-opt %s --husk-bound-attention --split-input-file | FileCheck %s

!q = !husk.tensor<1x4x3x16xf16, device "cuda">
!k = !husk.tensor<1x2x9x16xf16, device "cuda">
!u = !husk.tensor<1x2x1x9x16xf16, device "cuda">
!e = !husk.tensor<1x2x2x9x16xf16, strides [288, 144, 0, 16, 1], device "cuda">
!c = !husk.tensor<1x2x2x9x16xf16, device "cuda">
!r = !husk.tensor<1x4x9x16xf16, device "cuda">
!m = !husk.tensor<3x9xf16, device "cuda">
!sums = !husk.tensor<1x4x3xf32, device "cuda">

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
