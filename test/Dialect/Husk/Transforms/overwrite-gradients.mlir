// RUN: husk-opt %s --husk-overwrite-gradients | FileCheck %s

!t = !husk.tensor<4x8xf32>

// CHECK-LABEL: @main
func.func @main(%given: !t, %y: !t) -> (!t, !t, !t) {
  // CHECK: %[[OWN:.*]] = husk.op "aten::neg"
  // CHECK-NEXT: "aten::_log_softmax_backward_data.out"(%[[OWN]], %{{.*}}, 1, f32, %[[OWN]]) writes [2]
  %own = husk.op "aten::neg"(%given) : (!t) -> !t
  %a = husk.op "aten::_log_softmax_backward_data"(%own, %y, 1, f32) : (!t, !t) -> !t

  // An argument is the caller's, and a column is not summed before it is written.
  // CHECK-NOT: .out
  %b = husk.op "aten::_softmax_backward_data"(%given, %y, -1, f32) : (!t, !t) -> !t
  %other = husk.op "aten::exp"(%given) : (!t) -> !t
  %c = husk.op "aten::_softmax_backward_data"(%other, %y, 0, f32) : (!t, !t) -> !t
  // CHECK: return %[[OWN]],
  return %a, %b, %c : !t, !t, !t
}
