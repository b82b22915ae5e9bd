// RUN: husk-opt %s --husk-group-kernels --split-input-file | FileCheck %s
// RUN: husk-opt %s --husk-group-kernels --husk-to-cuda=gpu=sm_90 --split-input-file \
// RUN:   | FileCheck %s --check-prefix=CUDA

!x = !husk.tensor<2x128xf16, device "cuda">
!y = !husk.tensor<2x32xf16, device "cuda">
!q = !husk.tensor<32x128xi8, device "cuda">
!w = !husk.packed<32, 128, device "cuda">
#narrow = #husk.layout<bits = 4, group = 0, base = -8>
#wide = #husk.layout<bits = 8, group = 0, base = -128>

func.func private @recipe(%q: !q) -> !q { return %q : !q }
func.func private @unfused(%x: !x, %q: !q) -> !y {
  %y = husk.op "other::product"(%x, %q) : (!x, !q) -> !y
  return %y : !y
}

// CHECK-LABEL: func.func @main
// CUDA-LABEL: func.func @main
func.func @main(%x: !x, %other: !x, %q: !q) -> (!y, !y, !y, !y) {
  // The product with another layout stays behind.
  // CHECK:      husk.group {
  // CHECK-NEXT:   husk.dequant_matmul %arg0
  // CHECK-NEXT:   husk.dequant_matmul %arg0
  // CHECK-NEXT:   husk.yield
  // CHECK:      "aten::sin"
  // CHECK:      husk.dequant_matmul %arg0
  // CUDA: husk.checked_call {{.*}} named "multiply8x4_f16_int4m8_times2"
  %0 = husk.pack 0 @recipe(%q) as #narrow planes [] unfused @unfused : (!q) -> !w
  %a = husk.dequant_matmul %x, %0 : (!x, !w) -> !y
  %sin = husk.op "aten::sin"(%a) : (!y) -> !y
  %1 = husk.pack 1 @recipe(%q) as #wide planes [] unfused @unfused : (!q) -> !w
  %b = husk.dequant_matmul %x, %1 : (!x, !w) -> !y
  %2 = husk.pack 2 @recipe(%q) as #narrow planes [] unfused @unfused : (!q) -> !w
  %c = husk.dequant_matmul %x, %2 : (!x, !w) -> !y

  // CHECK:      husk.group {
  // CHECK-NEXT:   husk.dequant_matmul %arg1
  // CHECK-NEXT:   husk.dequant_matmul %arg1
  // CHECK-NEXT:   husk.map
  // CUDA: husk.checked_call {{.*}} named "multiply8x4_f16_int4m8_times2_then0"
  %gate = husk.dequant_matmul %other, %0 : (!x, !w) -> !y
  %up = husk.dequant_matmul %other, %2 : (!x, !w) -> !y
  %d = husk.map (%gate, %up) offsets [-1, -1] views [!y, !y] : (!y, !y) -> !y {
  ^bb0(%g: vector<32xf16>, %u: vector<32xf16>):
    %3 = arith.extf %g : vector<32xf16> to vector<32xf32>
    %4 = arith.extf %u : vector<32xf16> to vector<32xf32>
    %5 = arith.mulf %3, %4 : vector<32xf32>
    %6 = arith.truncf %5 : vector<32xf32> to vector<32xf16>
    husk.yield %6 : vector<32xf16>
  }
  return %sin, %b, %c, %d : !y, !y, !y, !y
}

// -----

!x = !husk.tensor<2x16xf32, device "cuda">
!row = !husk.tensor<1x16xf32, device "cuda">
!cache = !husk.tensor<9x16xf32, device "cuda">
!at = !husk.tensor<2xi64, device "cuda">

// CHECK-LABEL: func.func @main
// CUDA-LABEL: func.func @main
func.func @main(%x: !x, %keys: !cache, %values: !cache, %at: !at) -> !x {
  // CHECK:      %[[ROWS:.*]] = husk.group {
  // CHECK-NEXT:   %[[NEW:.*]] = husk.map (%arg0)
  // CHECK:        husk.put_rows %[[NEW]] {{.*}} into %arg1[0] at %arg3
  // CHECK-NEXT:   husk.put_rows %arg0 {{.*}} into %arg2[0] at %arg3
  // CHECK-NEXT:   husk.yield %[[NEW]]
  // CUDA: husk.checked_call {{.*}} at(%arg3, %arg3) of(%arg1, %arg2) along [0, 0] else
  %new = husk.map (%x) offsets [-1] views [!x] : (!x) -> !x {
  ^bb0(%own: vector<16xf32>):
    %0 = arith.negf %own : vector<16xf32>
    husk.yield %0 : vector<16xf32>
  }
  husk.op "aten::index_copy_"(%keys, 0, %at, %new) writes [0] : (!cache, !at, !x) -> ()
  husk.op "aten::index_copy_"(%values, 0, %at, %x) writes [0] : (!cache, !at, !x) -> ()

  // Its first row reads another than its own, which a different block may compute.
  // CHECK-NEXT: }
  // CHECK-NEXT: husk.map (%[[ROWS]], %arg0)
  // CUDA: husk.checked_call {{.*}} named "map_1"
  %sum = husk.map (%new, %x) offsets [16, -1] views [!row, !x] : (!x, !x) -> !x {
  ^bb0(%second: vector<16xf32>, %own: vector<16xf32>):
    %0 = arith.addf %second, %own : vector<16xf32>
    husk.yield %0 : vector<16xf32>
  }
  return %sum : !x
}
