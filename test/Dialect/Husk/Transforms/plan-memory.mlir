// RUN: husk-opt %s --husk-plan-memory --split-input-file | FileCheck %s

!x = !husk.tensor<8xf32>

module @kernels {
  func.func private @k(index, index, memref<?xf32>, memref<?xf32>)
}

// The first buffer is in use until the branch ends, and what is returned has none.
// CHECK-LABEL: @main
// CHECK: husk.alloc() in 0
// CHECK: husk.alloc() in 1
// CHECK: husk.alloc() in 0
// CHECK: husk.alloc() :
func.func @main(%x: !x, %n: i64, %again: i1) -> !x {
  %a = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%x : !x) outs(%a : !x)
  %b = husk.alloc() : !x
  scf.if %again {
    husk.launch @kernels::@k() tasks %n grain %n ins(%a : !x) outs(%b : !x)
  }
  %c = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%b : !x) outs(%c : !x)
  %d = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%c : !x) outs(%d : !x)
  return %d : !x
}
