// RUN: husk-opt %s --husk-fuse-dequant-matmul | FileCheck %s

// The scales are low-bit too, but the operator gets one row, for its largest tensor.
// CHECK: husk.products = [#husk.use<rows = 512, columns = 1,
// CHECK-SAME: obstacle = <UnknownOperator>, op = "other::gemv"
func.func @main(%x: !husk.tensor<1x64xf32>, %codes: !husk.tensor<512x1xui8> {husk.state},
                %scales: !husk.tensor<16xui8> {husk.state}) -> !husk.tensor<1x16xf32> {
  %y = husk.op "other::gemv"(%x, %scales, %codes)
      : (!husk.tensor<1x64xf32>, !husk.tensor<16xui8>, !husk.tensor<512x1xui8>) -> !husk.tensor<1x16xf32>
  return %y : !husk.tensor<1x16xf32>
}
