// RUN: husk-opt %s --husk-remove-mutation | FileCheck %s

!t = !husk.tensor<2xf32>

// CHECK-LABEL: @temporary
// CHECK: %[[Y:.*]] = husk.op "aten::sin"
// CHECK-NEXT: %[[Z:.*]] = husk.op "aten::mul.Tensor"(%[[Y]], 2)
// CHECK-NEXT: return %[[Z]]
func.func @temporary(%x: !t) -> !t {
  %y = husk.op "aten::sin"(%x) : (!t) -> !t
  husk.op "aten::mul_.Tensor"(%y, 2) writes [0] : (!t) -> ()
  return %y : !t
}

// CHECK-LABEL: @argument
// CHECK: "aten::mul_.Tensor"
func.func @argument(%x: !t) {
  husk.op "aten::mul_.Tensor"(%x, 2) writes [0] : (!t) -> ()
  return
}

// CHECK-LABEL: @earlier_view_is_used_later
// CHECK: "aten::mul_.Tensor"
func.func @earlier_view_is_used_later(%x: !t) -> !t {
  %y = husk.op "aten::sin"(%x) : (!t) -> !t
  %view = husk.op "aten::alias"(%y) aliases [0] : (!t) -> !t
  husk.op "aten::mul_.Tensor"(%y, 2) writes [0] : (!t) -> ()
  return %view : !t
}

// CHECK-LABEL: @result_keeps_its_dtype
// CHECK: %[[WIDE:.*]] = husk.op "aten::mul.Tensor"{{.*}} -> !husk.tensor<2xf32>
// CHECK-NEXT: husk.op "aten::{{.*}}"(%[[WIDE]], bf16{{.*}} -> !husk.tensor<2xbf16>
func.func @result_keeps_its_dtype(%x: !husk.tensor<2xbf16>, %wide: !t) -> !husk.tensor<2xbf16> {
  %y = husk.op "aten::sin"(%x) : (!husk.tensor<2xbf16>) -> !husk.tensor<2xbf16>
  husk.op "aten::mul_.Tensor"(%y, %wide) writes [0] : (!husk.tensor<2xbf16>, !t) -> ()
  return %y : !husk.tensor<2xbf16>
}
