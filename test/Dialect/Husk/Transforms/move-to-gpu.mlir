// RUN: husk-opt %s --husk-move-to-gpu --split-input-file --verify-diagnostics | FileCheck %s

!x = !husk.tensor<4xf32>

// CHECK-LABEL: @factories(%arg0: !husk.tensor<4xf32, device "cuda">)
// CHECK-NEXT: "aten::ones"([4], f32, none, #husk.device<"cuda">) : () -> !husk.tensor<4xf32, device "cuda">
// CHECK-NEXT: "aten::gelu"(%arg0, "tanh")
// CHECK-NEXT: "meta") : () -> !husk.tensor<4xf32, device "meta">
func.func @factories(%x: !x) -> (!x, !x) {
  %0 = husk.op "aten::ones"([4], f32, none, #husk.device<"cpu">) : () -> !x
  %1 = husk.op "aten::gelu"(%x, "tanh") : (!x) -> !x
  %2 = husk.op "aten::ones"([4], f32, none, "meta") : () -> !husk.tensor<4xf32, device "meta">
  return %0, %1 : !x, !x
}

// -----

!q = !husk.tensor<1x4x3x8xf16, strides [96, 8, 32, 1]>
!k = !husk.tensor<1x2x3x8xf16>
!sums = !husk.tensor<1x4x3xf32>

// CHECK-LABEL: @attention
// CHECK-NEXT: %[[A:.*]] = husk.op "aten::scaled_dot_product_attention"(%arg0, %arg1, %arg1, none, 0.0{{.*}}, true, none, true)
// CHECK-NEXT: %[[R:.*]] = husk.op "aten::empty_like"(%arg0)
// CHECK-NEXT: husk.op "aten::copy_"(%[[R]], %[[A]])
// CHECK-NEXT: return %[[R]]
func.func @attention(%q: !q, %k: !k) -> !q {
  %0:2 = husk.op "aten::_scaled_dot_product_flash_attention_for_cpu"(%q, %k, %k, 0.0 : f64, true)
      : (!q, !k, !k) -> (!q, !sums)
  return %0#0 : !q
}

// -----

!q = !husk.tensor<1x4x3x8xf16>
!sums = !husk.tensor<1x4x3xf32>

func.func @sums(%q: !q) -> !sums {
  // expected-error @below {{a GPU has no attention that gives the logarithms}}
  %0:2 = husk.op "aten::_scaled_dot_product_flash_attention_for_cpu"(%q, %q, %q)
      : (!q, !q, !q) -> (!q, !sums)
  return %0#1 : !sums
}
