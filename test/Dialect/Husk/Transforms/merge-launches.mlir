// RUN: husk-opt %s --husk-merge-launches --split-input-file | FileCheck %s

!x = !husk.tensor<8xf32>

module @kernels {
  func.func private @k(index, index, memref<?xf32>, memref<?xf32>)
}

// CHECK-LABEL: @main
// CHECK: %[[A:.*]] = husk.alloc
// CHECK-NEXT: %[[C:.*]] = husk.alloc
// CHECK-NEXT: outs(%[[A]] {{.*}} with_next
// CHECK-NEXT: outs(%[[C]] : !husk.tensor<8xf32>){{$}}
// CHECK: ins(%[[A]]
func.func @main(%x: !x, %n: i64) -> (!x, !x) {
  %a = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%x : !x) outs(%a : !x)
  %b = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%a : !x) outs(%b : !x)
  %c = husk.alloc() : !x
  husk.launch @kernels::@k() tasks %n grain %n ins(%x : !x) outs(%c : !x)
  return %b, %c : !x, !x
}
