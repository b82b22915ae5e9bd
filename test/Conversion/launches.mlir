// REQUIRES: x86_64
// RUN: husk-opt %s --husk-to-cpu=cpu=haswell --husk-merge-launches --husk-plan-memory --husk-freeze-weights | FileCheck %s

!x = !husk.tensor<1x64xf32>
!h = !husk.tensor<1x1x1x64xf32>
!q = !husk.tensor<64x64xi8>
!w = !husk.packed<64, 64>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// The packed weight takes the place of its source.
// CHECK-LABEL: @main(%arg0: !husk.tensor<1x64xf32>, %arg1: !husk.packed<64, 64> {husk.pack = 0 : i64})
func.func @main(%x: !x, %q: !q) -> !h {
  %w = husk.pack 0 @recipe(%q) as #husk.layout<bits = 4, group = 0, base = -8> planes [] : (!q) -> !w

  // Two products run together, and so have two buffers. The third needs the first's result.
  // CHECK: %[[A:.*]] = husk.alloc() in [[FIRST:[0-9]+]] : !husk.tensor<1x64xf32>
  // CHECK: %[[B:.*]] = husk.alloc() in
  // CHECK-NEXT: husk.launch @kernels::@multiply{{.*}} outs(%[[A]] {{.*}} with_next
  // CHECK-NEXT: husk.launch @kernels::@multiply{{.*}} outs(%[[B]] : !husk.tensor<1x64xf32>){{$}}
  // CHECK: husk.launch @kernels::@multiply{{.*}}, %[[A]] :
  %0 = husk.dequant_matmul %x, %w : (!x, !w) -> !x
  %1 = husk.dequant_matmul %x, %w : (!x, !w) -> !x
  %2 = husk.dequant_matmul %x, %w bias %0 : (!x, !w, !x) -> !x

  // The first buffer is free again.
  // CHECK: husk.alloc() in [[FIRST]] :
  %3 = husk.dequant_matmul %2, %w bias %1 : (!x, !w, !x) -> !x

  // What is returned has no buffer.
  // CHECK: %[[Y:.*]] = husk.alloc() :
  // CHECK: husk.launch @kernels::@attend_f32_64
  // CHECK: return %[[Y]]
  %4 = husk.op "aten::view"(%3, [1, 1, 1, 64]) aliases [0] : (!x) -> !h
  %5 = husk.attention %4, %4, %4 : (!h, !h, !h) -> !h
  return %5 : !h
}
