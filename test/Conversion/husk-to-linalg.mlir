// RUN: husk-opt %s --convert-husk-to-linalg --split-input-file --verify-diagnostics | FileCheck %s

!x = !husk.tensor<?x8xf32>
!q = !husk.tensor<8x4xui8>
!w = !husk.tensor<8x4xf32>
!y = !husk.tensor<?x4xf32>

// CHECK-LABEL: @main(%arg0: tensor<?x8xf32> {husk.name = "arg0"}, %arg1: tensor<8x4xi8>
// CHECK: arith.uitofp
// CHECK: linalg.matmul
// CHECK-NOT: husk.
func.func @main(%x: !x, %q: !q) -> !y {
  %w = husk.op "aten::_to_copy"(%q, f32) : (!q) -> !w
  %y = husk.op "aten::mm"(%x, %w) : (!x, !w) -> !y
  return %y : !y
}

// -----

!x = !husk.tensor<4xf32>
!h = !husk.tensor<2xf32>

// What is written to comes back.
// CHECK-LABEL: @main
// CHECK-SAME: -> (tensor<4xf32> {husk.name = "arg0"})
// CHECK: %[[NEW:.*]] = tensor.insert_slice %{{.*}} into %arg0[2] [2] [1]
// CHECK: return %[[NEW]]
func.func @main(%x: !x) {
  %half = husk.op "aten::slice.Tensor"(%x, 0, -2) aliases [0] : (!x) -> !h
  husk.op "aten::mul_.Tensor"(%half, 3) writes [0] : (!h) -> ()
  return
}

// -----

!x = !husk.tensor<4xf32>

// CHECK-LABEL: @main
// CHECK: scf.if %arg1 -> (tensor<4xf32>)
// CHECK: math.exp
func.func @main(%x: !x, %grows: i1) -> !x {
  %y = scf.if %grows -> !x {
    %0 = husk.op "aten::exp"(%x) : (!x) -> !x
    scf.yield %0 : !x
  } else {
    scf.yield %x : !x
  }
  return %y : !x
}

// -----

!x = !husk.tensor<4xf32>
func.func @main(%x: !x, %clears: i1) {
  scf.if %clears {
    // expected-error @below {{a write in a branch or a loop}}
    husk.op "aten::zero_"(%x) writes [0] : (!x) -> ()
  }
  return
}

// -----

!x = !husk.tensor<4xf32>
func.func @main(%x: !x) -> !x {
  // expected-error @below {{aten::round can't be converted to linalg in this form}}
  %y = husk.op "aten::round"(%x, 2) : (!x) -> !x
  return %y : !x
}
