// REQUIRES: x86_64
// RUN: husk-opt %s --husk-to-cpu=cpu=haswell | FileCheck %s --check-prefixes=CHECK,AVX2
// RUN: husk-opt %s --husk-to-cpu=cpu=cascadelake | FileCheck %s --check-prefixes=CHECK,VNNI
// RUN: husk-opt %s --husk-to-cpu='cpu=haswell precision=exact' | FileCheck %s --check-prefixes=CHECK,EXACT
// RUN: husk-opt %s --husk-to-cpu=cpu=aarch64:neoverse-n1 | FileCheck %s --check-prefixes=CHECK,NEON
// RUN: not husk-opt %s --husk-to-cpu=cpu=abacus 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// UNKNOWN: LLVM knows no x86_64 processor called 'abacus'

!x = !husk.tensor<?x64xf32>
!y = !husk.tensor<?x40xf32>
!q = !husk.tensor<40x64xi8>
!w = !husk.packed<40, 64>
#int4 = #husk.layout<bits = 4, group = 0, base = -8>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// CHECK-LABEL: @main
func.func @main(%x: !x, %q: !q) -> (!y, !y, !y, !y) {
  // CHECK: %[[W:.*]] = husk.pack {{.*}}husk.kernel = "multiply_f32_int4m8{{(_exact)?}}"
  %w = husk.pack 0 @recipe(%q) as #int4 planes [] : (!q) -> !w

  // Two products of one input share its preparation.
  // CHECK: husk.launch @kernels::@prepare_f32_int4{{.*}} outs(%[[SCRATCH:[^ ]*]] :
  // CHECK-NOT: @prepare
  // CHECK-COUNT-2: husk.launch @kernels::@multiply_f32_int4m8{{.*}} ins(%[[SCRATCH]], %[[W]],
  %0 = husk.dequant_matmul %x, %w : (!x, !w) -> !y
  %1 = husk.dequant_matmul %x, %w : (!x, !w) -> !y

  // CHECK: "aten::neg_"
  // CHECK: husk.launch @kernels::@prepare_f32_int4
  husk.op "aten::neg_"(%x) writes [0] : (!x) -> ()
  %2 = husk.dequant_matmul %x, %w : (!x, !w) -> !y

  // CHECK: husk.dequant_matmul
  %unmeasured = husk.pack 1 @recipe(%q) planes [] : (!q) -> !w
  %3 = husk.dequant_matmul %x, %unmeasured : (!x, !w) -> !y
  return %0, %1, %2, %3 : !y, !y, !y, !y
}

// CHECK: module @kernels
// CHECK: func.func @prepare_f32_int4{{(_exact)?}}(
// CHECK: func.func @multiply_f32_int4m8{{(_exact)?}}(
// AVX2: "llvm.x86.avx2.pmadd.ub.sw"
// AVX2: vector.fma {{.*}} : vector<8xf32>
// VNNI: "llvm.x86.avx512.vpdpbusd.512"
// VNNI: vector.fma {{.*}} : vector<16xf32>
// NEON: "llvm.aarch64.neon.sdot"
// NEON: vector.fma {{.*}} : vector<4xf32>
// EXACT-NOT: llvm.call_intrinsic
// EXACT: vector.fma
// EXACT-NOT: llvm.call_intrinsic
// CHECK-NOT: func.func
