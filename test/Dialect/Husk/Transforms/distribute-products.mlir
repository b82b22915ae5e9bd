// RUN: husk-opt %s --husk-distribute-products --husk-drop-dead-ops --split-input-file | FileCheck %s

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!w = !husk.tensor<8x4xf32>
!a = !husk.tensor<8x1xf32>
!b = !husk.tensor<1x4xf32>

// CHECK-LABEL: @low_rank
// CHECK-SAME: (%[[X:[^:]*]]: {{[^%]*}}%[[Q:[^:]*]]: {{[^%]*}}%[[A:[^:]*]]: {{[^%]*}}%[[B:[^:]*]]:
// CHECK: %[[W:.*]] = husk.op "aten::_to_copy"(%[[Q]], f32)
// CHECK: "aten::mm"(%{{.*}}, %[[W]]) {husk.corrected}
// CHECK: "aten::mm"(%{{.*}}, %[[A]]) {{.*}} -> !husk.tensor<2x1xf32>
// CHECK: "aten::mm"(%{{.*}}, %[[B]]) {{.*}} -> !husk.tensor<2x4xf32>
// CHECK: "aten::add.Tensor"{{.*}} -> !husk.tensor<2x4xf32>
func.func @low_rank(%x: !x, %q: !q {husk.state}, %a: !a {husk.state}, %b: !b {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::mm"(%a, %b) : (!a, !b) -> !w
  %2 = husk.op "aten::add.Tensor"(%0, %1) : (!w, !w) -> !w
  %3 = husk.op "aten::mm"(%x, %2) : (!x, !w) -> !y
  return %3 : !y
}

// -----

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!w = !husk.tensor<8x4xf32>
!h = !husk.tensor<8x8xf32>

// CHECK-LABEL: @rotation
// CHECK-SAME: (%[[X:[^:]*]]: {{[^%]*}}%[[Q:[^:]*]]: {{[^%]*}}%[[H:[^:]*]]:
// CHECK: %[[W:.*]] = husk.op "aten::_to_copy"(%[[Q]], f32)
// CHECK: "aten::mm"(%{{.*}}, %[[H]]) {{.*}} -> !husk.tensor<2x8xf32>
// CHECK: "aten::mm"(%{{.*}}, %[[W]]) {husk.rotated}
func.func @rotation(%x: !x, %q: !q {husk.state}, %h: !h {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::mm"(%h, %0) : (!h, !w) -> !w
  %2 = husk.op "aten::mm"(%x, %1) : (!x, !w) -> !y
  return %2 : !y
}

// CHECK-LABEL: @factor_that_changes
// CHECK: %[[W:.*]] = husk.op "aten::mm"{{.*}} -> !husk.tensor<8x4xf32>
// CHECK: "aten::mm"(%{{.*}}, %[[W]])
func.func @factor_that_changes(%x: !x, %q: !q {husk.state}, %h: !h {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::mm"(%h, %0) : (!h, !w) -> !w
  husk.op "aten::neg_"(%h) writes [0] : (!h) -> ()
  %2 = husk.op "aten::mm"(%x, %1) : (!x, !w) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!w = !husk.tensor<8x4xf32>
!i = !husk.tensor<2xi64>
!v = !husk.tensor<2xf32>

// CHECK-LABEL: @outliers
// CHECK: %[[PATCHED:.*]] = husk.op "aten::index_put"
// CHECK: %[[BASE:.*]] = husk.op "aten::clone"
// CHECK: %[[REST:.*]] = husk.op "aten::sub.Tensor"(%[[PATCHED]], %[[BASE]])
// CHECK: "aten::mm"(%{{.*}}, %[[BASE]]) {husk.corrected}
// CHECK: "aten::mm"(%{{.*}}, %[[REST]]) {husk.sparse = 2 : i64}
func.func @outliers(%x: !x, %q: !q {husk.state}, %i: !i {husk.state}, %v: !v {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::index_put"(%0, [%i, %i], %v) : (!w, !i, !i, !v) -> !w
  %2 = husk.op "aten::mm"(%x, %1) : (!x, !w) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<2x64xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<128x1xui8>
!s = !husk.tensor<4xf32>

// CHECK-LABEL: @operator_of_a_library
// CHECK-NOT: bitsandbytes
// CHECK: "aten::index_select"
// CHECK: "aten::mul.Tensor"
// CHECK: "aten::mm"
// CHECK-NOT: bitsandbytes
func.func @operator_of_a_library(%x: !x, %q: !q {husk.state}, %s: !s {husk.state}) -> !y {
  %0 = husk.op "bitsandbytes::gemm_4bit"(%x, %q, [4, 64], %s, 64, "nf4") : (!x, !q, !s) -> !y
  return %0 : !y
}
