// RUN: husk-opt %s --husk-to-cuda=gpu=sm_90 | husk-opt | FileCheck %s
// RUN: husk-opt %s --husk-to-cpu | FileCheck %s --check-prefix=CPU
// RUN: not husk-opt %s --husk-to-cuda=gpu=sm_75 2>&1 | FileCheck %s --check-prefix=OLD
// RUN: husk-opt %s --husk-to-cuda=gpu=sm_89 | FileCheck %s --check-prefix=EARLIER
// RUN: echo '{"schedules": [{"codes": "int4", "outputs": 40, "inputs": 1024, \
// RUN:   "rows": 50, "tile": 16, "stages": 5, "splits": 1}]}' > %t.json
// RUN: husk-opt %s --husk-to-cuda=tuning=%t.json | FileCheck %s --check-prefix=TUNED
// RUN: not husk-opt %s --husk-to-cuda=tuning=%t.absent 2>&1 | FileCheck %s --check-prefix=ABSENT

// EARLIER-NOT: {{griddepcontrol|wgmma}}
// TUNED: husk.kernel = "multiply16x5_f16_int4m8"
// TUNED: husk.checked_call {{.*}} up to [50]
// TUNED: husk.kernel = "multiply8x4_f16_table4
// ABSENT: the table of schedules can't be used: {{.*}}.absent': No such file
// CPU-COUNT-3: husk.dequant_matmul
// OLD: the kernels need sm_80 or later, not sm_75

!x = !husk.tensor<?x1024xf16, device "cuda:0">
!y = !husk.tensor<?x40xf16, device "cuda:0">
!batch = !husk.tensor<2x3x1024xf16, device "cuda:0">
!results = !husk.tensor<2x3x40xf16, device "cuda:0">
!bias = !husk.tensor<40xf16, device "cuda:0">
!q = !husk.tensor<40x1024xi8, device "cuda:0">
!w = !husk.packed<40, 1024, device "cuda:0">
#int4 = #husk.layout<bits = 4, group = 0, base = -8>
#table = #husk.layout<bits = 4, group = 20, coding = "table", scale = f32>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

func.func private @unfused(%x: !x, %q: !q) -> !y {
  %y = husk.op "example::product"(%x, %q) : (!x, !q) -> !y
  return %y : !y
}

// CHECK-LABEL: @main
func.func @main(%x: !x, %batch: !batch, %bias: !bias, %q: !q) -> (!y, !y, !results) {
  // CHECK: %[[W:.*]] = husk.pack 0 {{.*}}husk.kernel = "multiply8x4_f16_int4m8"
  %w = husk.pack 0 @recipe(%q) as #int4 planes [] unfused @unfused : (!q) -> !w

  // Any number of rows takes every tier, and equal products share them.
  // CHECK: husk.checked_call [[TIERS:.*]] up to [8, 16, 64, 128, 512] (%arg0, %[[W]]) else @unfused(%arg3)
  // CHECK: husk.checked_call [[TIERS]] up to
  %0 = husk.dequant_matmul %x, %w : (!x, !w) -> !y
  %1 = husk.dequant_matmul %x, %w : (!x, !w) -> !y

  // Six rows take one.
  // CHECK: %[[FLAT:.*]] = husk.op "aten::reshape"(%arg1,
  // CHECK: %[[Y:.*]] = husk.checked_call [@[[SIX:[a-z_0-9]*]]] up to [] (%[[FLAT]], %{{.*}}) with(%arg2) else @[[BIASED:[a-z_0-9]*]](
  // CHECK: husk.op "aten::_unsafe_view"(%[[Y]],
  %t = husk.pack 1 @recipe(%q) as #table planes [] unfused @unfused : (!q) -> !w
  %2 = husk.dequant_matmul %batch, %t bias %bias : (!batch, !w, !bias) -> !results
  return %0, %1, %2 : !y, !y, !results
}

!bytes = !husk.tensor<3x3xi8, device "cuda:0">
!sums = !husk.tensor<3x3xi32, device "cuda:0">

// CHECK-LABEL: @integers
// CHECK-NEXT: husk.op "husk::int_mm"(%arg0, %arg0)
func.func @integers(%x: !bytes) -> !sums {
  %0 = husk.op "aten::_int_mm"(%x, %x) : (!bytes, !bytes) -> !sums
  return %0 : !sums
}

// CHECK: gpu.module @gpu_kernels [#nvvm.target<chip = "sm_90"
// CHECK: gpu.func @multiply8x4_f16_int4m8({{.*}}husk.shared_bytes = 40960
// CHECK-SAME: nvvm.minctasm = 3
// Only the weight, which is the seventh argument, is read before the wait.
// CHECK-NOT: %arg{{[5789]}}[
// CHECK: nvvm.cp.async.shared.global
// CHECK-NOT: %arg{{[5789]}}[
// CHECK: nvvm.griddepcontrol wait
// CHECK: %arg5[
// CHECK: scf.for
// CHECK-NEXT: nvvm.cp.async.wait.group 2
// CHECK-NEXT: gpu.barrier
// CHECK: nvvm.cp.async.commit.group
// CHECK: nvvm.ldmatrix
// CHECK: "lop3.b32
// CHECK-COUNT-16: nvvm.mma.sync
// CHECK-NOT: nvvm.mma.sync
// The last block to arrive adds the parts.
// CHECK: "atom.acq_rel.gpu.global.inc.u32
// CHECK: gpu.func @multiply128x2_f16_int4m8({{.*}}husk.specific
// CHECK: "fence.proxy.async
// CHECK-COUNT-2: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
// CHECK: gpu.func @multiply8x4_f16_table4_g20_scale_f32(
// CHECK: nvvm.prmt

// CHECK: func.func private @multiply_tall(
// CHECK-NEXT: husk.checked_call {{.*}} named "multiply128x2_f16_int4m8"

// CHECK: func.func private @decode_and_multiply(
// CHECK: husk.gpu_launch @gpu_kernels::@decode_f16_int4m8
// CHECK: husk.op "aten::mm"

// Groups of 20 are padded, and so the input has to be.
// CHECK: func.func private @[[SIX]](
// CHECK: husk.gpu_launch @gpu_kernels::@prepare_f16_table4_g20
// CHECK: husk.gpu_launch @gpu_kernels::@multiply8x4_f16_table4_g20{{.*}} counts

// CHECK: func.func private @[[BIASED]](
// CHECK-NEXT: "example::product"
// CHECK-NEXT: "aten::add.Tensor"
