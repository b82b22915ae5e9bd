// RUN: husk-opt %s --husk-expand-products | FileCheck %s

// CHECK-LABEL: func.func @scaled
// CHECK-SAME: (%[[X:.*]]: !husk.tensor<?x64xf32>, %{{.*}}: !husk.tensor<16x64xi8>
// CHECK: %[[WEIGHT:.*]] = husk.op "aten::mul.Tensor"{{.*}} -> !husk.tensor<16x64xf32
// CHECK: %[[COLUMNS:.*]] = husk.op "aten::{{.*}}"(%[[WEIGHT]]
// CHECK: %[[Y:.*]] = husk.op "aten::matmul"(%[[X]], %[[COLUMNS]])
// CHECK-NOT: int8pack
// CHECK: return %[[Y]]
func.func @scaled(%x: !husk.tensor<?x64xf32>, %codes: !husk.tensor<16x64xi8> {husk.state},
                  %scale: !husk.tensor<16xf32> {husk.state}) -> !husk.tensor<?x16xf32> {
  %y = husk.op "aten::_weight_int8pack_mm"(%x, %codes, %scale)
      : (!husk.tensor<?x64xf32>, !husk.tensor<16x64xi8>, !husk.tensor<16xf32>) -> !husk.tensor<?x16xf32>
  return %y : !husk.tensor<?x16xf32>
}

// CHECK-LABEL: func.func @integers
// CHECK: husk.op "aten::matmul"({{.*}}) : (!husk.tensor<4x64xi32>, !husk.tensor<64x16xi32>)
// CHECK-NOT: _int_mm
func.func @integers(%x: !husk.tensor<4x64xi8>, %codes: !husk.tensor<64x16xi8>) -> !husk.tensor<4x16xi32> {
  %y = husk.op "aten::_int_mm"(%x, %codes)
      : (!husk.tensor<4x64xi8>, !husk.tensor<64x16xi8>) -> !husk.tensor<4x16xi32>
  return %y : !husk.tensor<4x16xi32>
}
