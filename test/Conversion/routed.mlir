// REQUIRES: x86_64
// RUN: husk-opt %s --husk-to-cpu=cpu=haswell | FileCheck %s --check-prefix=CPU
// RUN: husk-opt %s --convert-husk-to-linalg | FileCheck %s --check-prefix=LINALG

!x = !husk.tensor<?x64xf32>
!y = !husk.tensor<?x32xf32>
!ends = !husk.tensor<3xi32>
!q = !husk.tensor<96x64xi8>
!w = !husk.packed<96, 64>
#int4 = #husk.layout<bits = 4, group = 0, base = -8>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// All groups are one launch, which reads the ends itself.
// CPU-LABEL: @main
// CPU: husk.launch @kernels::@routed_prepare{{.*}}%arg1
// CPU: husk.launch @kernels::@routed_multiply{{.*}}%arg1
// CPU-NOT: husk.launch
// CPU: return
// LINALG-LABEL: @main
// LINALG-NOT: = husk.
// LINALG: linalg.generic
// LINALG-NOT: = husk.
// LINALG: return
func.func @main(%x: !x, %ends: !ends, %q: !q) -> !y {
  %w = husk.pack 0 @recipe(%q) as #int4 planes [] : (!q) -> !w
  %0 = husk.routed_matmul %x, %w by %ends : (!x, !w, !ends) -> !y
  return %0 : !y
}
