// RUN: husk-opt %s --verify-roundtrip --split-input-file | FileCheck %s

// CHECK-LABEL: @types
// CHECK-SAME: !husk.tensor<f32>
// CHECK-SAME: !husk.tensor<?x64xbf16, strides [1, ?]>
// CHECK-SAME: !husk.tensor<4xcomplex<f32>, device "cuda:0", conj, neg>
// CHECK-SAME: !husk.object<@list>
// CHECK-SAME: !husk.object<@Int8, !husk.tensor<4x8xf32>>
// CHECK-SAME: !husk.packed<4, 8>
func.func private @types(
    !husk.tensor<f32>, !husk.tensor<?x64xbf16, strides [1, ?]>,
    !husk.tensor<4xcomplex<f32>, device "cuda:0", conj, neg>, !husk.object<@list>,
    !husk.object<@Int8, !husk.tensor<4x8xf32>>, !husk.packed<4, 8>)

// -----

func.func private @case()
husk.class @Base {}

// CHECK-LABEL: husk.class @Derived bases [@Base] {
// CHECK-NEXT: husk.attribute "bits" = #husk.literal<"8">
// CHECK-NEXT: husk.method "step" [@case]
// CHECK-NEXT: husk.property "gain" get [@case] set [@case]
// CHECK-NEXT: husk.handlers __torch_dispatch__ {aten.mm.default = [@case]}
husk.class @Derived bases [@Base] {
  husk.attribute "bits" = #husk.literal<"8">
  husk.method "step" [@case]
  husk.property "gain" get [@case] set [@case]
  husk.handlers __torch_dispatch__ {"aten.mm.default" = [@case]}
}

// CHECK: husk.instance state @a of @Base : !husk.object<@Base> {"self" = @a, #husk.item<"0"> = #husk.literal<"None">}
husk.instance state @a of @Base : !husk.object<@Base> {
  "self" = @a, #husk.item<"0"> = #husk.literal<"None">}

// -----

!t = !husk.tensor<?x8xf32>

// CHECK-LABEL: @operators
// CHECK-SAME: (%[[X:.*]]: !husk.tensor<?x8xf32>)
func.func @operators(%x: !t) {
  // CHECK: %[[N:.*]] = husk.extent %[[X]][0]
  %n = husk.extent %x[0] : !t
  // CHECK: %[[ROW:.*]] = husk.op "aten::slice.Tensor"(%[[X]], 0, none, %[[N]]) aliases [0]
  %row = husk.op "aten::slice.Tensor"(%x, 0, none, %n) aliases [0] : (!t, i64) -> !t
  // CHECK: husk.op "aten::cat"([%[[X]], %[[ROW]]], -1) grad
  %both = husk.op "aten::cat"([%x, %row], -1) grad : (!t, !t) -> !t
  // CHECK: husk.op "aten::normal_"(%[[ROW]], 5.000000e-01 : f64) writes [0] ordered
  husk.op "aten::normal_"(%row, 0.5 : f64) writes [0] ordered : (!t) -> ()
  return
}
