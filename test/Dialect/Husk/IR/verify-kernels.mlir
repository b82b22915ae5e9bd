// RUN: husk-opt %s --split-input-file --verify-diagnostics

!x = !husk.tensor<2x8xf16>
!w = !husk.packed<4, 8, device "cuda:1">
!y = !husk.tensor<2x4xf16, device "cuda:1">

func.func @mixed_devices(%x: !x, %w: !w) {
  // expected-error @below {{has its weight on cuda:1, but an operand on cpu}}
  %y = husk.dequant_matmul %x, %w : (!x, !w) -> !y
  return
}

// -----

!x = !husk.tensor<2xf16, device "cuda:0">
!y = !husk.tensor<2xf16, device "cuda:1">

func.func @two_gpus(%n: i64, %x: !x, %y: !y) {
  // expected-error @below {{needs all its tensors on one GPU}}
  husk.gpu_launch @gpu_kernels::@k() grid(%n, %n, %n) ins(%x : !x) outs(%y : !y)
  return
}

// -----

!x = !husk.tensor<2x8xf16, device "cuda">
!w = !husk.packed<8, 8, device "cuda">

func.func @limits(%x: !x, %w: !w) {
  // expected-error @below {{needs ascending limits for all its callees but the last}}
  %y = husk.checked_call [@limits] up to [8] (%x, %w) else @limits() : (!x, !w) -> !x
  return
}

// -----

!x = !husk.tensor<2x8xf16, device "cuda">
!w = !husk.packed<8, 8, device "cuda">

func.func @arguments(%x: !x, %w: !w) {
  // expected-error @below {{passes 1 arguments to a function that takes 2}}
  %y = husk.checked_call [@arguments] up to [] (%x, %w) else @arguments() : (!x, !w) -> !x
  return
}
