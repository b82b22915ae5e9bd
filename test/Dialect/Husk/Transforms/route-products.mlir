// RUN: husk-opt %s --husk-route-products --husk-drop-dead-ops --split-input-file | FileCheck %s
// RUN: husk-opt %s --husk-route-products --husk-fuse-dequant-matmul --husk-drop-dead-ops \
// RUN:   --split-input-file | FileCheck %s --check-prefix=FUSED

!x = !husk.tensor<?x1x8xf32>
!y = !husk.tensor<?x1x4xf32>
!ids = !husk.tensor<?xi64>
!q = !husk.tensor<3x8x4xi8>
!w = !husk.tensor<3x8x4xf32>
!chosen = !husk.tensor<?x8x4xf32>

// The rows are sorted by their expert, multiplied in groups, and put back.
// CHECK-LABEL: @indexed
// CHECK: %[[ORDER:.*]] = husk.op "aten::argsort"
// CHECK: %[[ENDS:.*]] = husk.op "aten::searchsorted.Tensor"
// CHECK: "husk::grouped_mm"({{.*}}, %[[ENDS]])
// CHECK: "aten::argsort"(%[[ORDER]])
// CHECK-NOT: "aten::bmm"
// FUSED-LABEL: @indexed
// FUSED: %[[W:.*]] = husk.pack {{.*}} -> !husk.packed<96, 8>
// FUSED: husk.routed_matmul %{{.*}}, %[[W]] by
func.func @indexed(%x: !x, %ids: !ids, %q: !q {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::index.Tensor"(%0, [%ids]) : (!w, !ids) -> !chosen
  %2 = husk.op "aten::bmm"(%x, %1) : (!x, !chosen) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<?x1x8xf32>
!y = !husk.tensor<?x1x4xf32>
!ids = !husk.tensor<?xi64>
!w = !husk.tensor<3x8x4xf32>
!chosen = !husk.tensor<?x8x4xf32>

// CHECK-LABEL: @dense
// CHECK-NEXT: "aten::index.Tensor"
// CHECK-NEXT: "aten::bmm"
func.func @dense(%x: !x, %ids: !ids, %w: !w {husk.state}) -> !y {
  %0 = husk.op "aten::index.Tensor"(%w, [%ids]) : (!w, !ids) -> !chosen
  %1 = husk.op "aten::bmm"(%x, %0) : (!x, !chosen) -> !y
  return %1 : !y
}

// -----

!x = !husk.tensor<?x8xf32>
!y = !husk.tensor<?x4xf32>
!ends = !husk.tensor<3xi32>
!q = !husk.tensor<3x8x4xi8>
!w = !husk.tensor<3x8x4xf32>

// CHECK-LABEL: @stand_in
// CHECK: "husk::grouped_mm"(%arg0, %{{.*}}, %arg1)
// FUSED-LABEL: @stand_in
// FUSED: husk.routed_matmul %arg0, %{{.*}} by %arg1
func.func @stand_in(%x: !x, %ends: !ends, %q: !q {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "transformers::grouped_mm_fallback"(%x, %0, %ends) : (!x, !w, !ends) -> !y
  return %1 : !y
}

// -----

!x = !husk.tensor<?x1x8xf32>
!y = !husk.tensor<?x1x4xf32>
!ids = !husk.tensor<?xi64>
!q = !husk.tensor<3x8x4xi8>
!w = !husk.tensor<3x8x4xf32>
!chosen = !husk.tensor<?x8x4xf32>

// CHECK-LABEL: @with_a_bias
// CHECK: "husk::grouped_mm"
// CHECK: "aten::add.Tensor"(%{{.*}}, %arg2)
// FUSED-LABEL: @with_a_bias
// FUSED: husk.routed_matmul
func.func @with_a_bias(%x: !x, %ids: !ids, %bias: !y, %q: !q {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::index.Tensor"(%0, [%ids]) : (!w, !ids) -> !chosen
  %2 = husk.op "aten::baddbmm"(%bias, %x, %1) : (!y, !x, !chosen) -> !y
  return %2 : !y
}

// -----

!x = !husk.tensor<5x1x16xf32>
!y = !husk.tensor<5x1x4xf32>
!ids = !husk.tensor<5x2xi64>
!q = !husk.tensor<3x8x4xi8>
!w = !husk.tensor<3x8x4xf32>
!chosen = !husk.tensor<5x2x8x4xf32>
!stacked = !husk.tensor<5x16x4xf32>

// Each row meets two matrices, one above the other.
// CHECK-LABEL: @summed
// CHECK: "husk::grouped_mm"{{.*}} -> !husk.tensor<10x4xf32>
// CHECK: "aten::sum.dim_IntList"(%{{.*}}, [1])
// FUSED-LABEL: @summed
// FUSED: husk.routed_matmul
func.func @summed(%x: !x, %ids: !ids, %q: !q {husk.state}) -> !y {
  %0 = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %1 = husk.op "aten::index.Tensor"(%0, [%ids]) : (!w, !ids) -> !chosen
  %2 = husk.op "aten::view"(%1, [5, 16, 4]) aliases [0] : (!chosen) -> !stacked
  %3 = husk.op "aten::bmm"(%x, %2) : (!x, !stacked) -> !y
  return %3 : !y
}
