// RUN: husk-opt %s --husk-drop-dead-ops | FileCheck %s

!t = !husk.tensor<2xf32>

// CHECK-LABEL: @only_ever_filled
// CHECK-NEXT: return
func.func @only_ever_filled(%x: !t) {
  %y = husk.op "aten::empty_like"(%x) : (!t) -> !t
  %view = husk.op "aten::alias"(%y) aliases [0] : (!t) -> !t
  husk.op "aten::copy_"(%view, %x) writes [0] : (!t, !t) -> ()
  return
}

// CHECK-LABEL: @read_through_another_view
// CHECK: "aten::copy_"
func.func @read_through_another_view(%x: !t) -> !t {
  %y = husk.op "aten::empty_like"(%x) : (!t) -> !t
  %view = husk.op "aten::alias"(%y) aliases [0] : (!t) -> !t
  husk.op "aten::copy_"(%view, %x) writes [0] : (!t, !t) -> ()
  return %y : !t
}

// CHECK-LABEL: @visible_effects
// CHECK: "aten::zero_"
// CHECK: "aten::rand_like"
func.func @visible_effects(%x: !t) {
  %view = husk.op "aten::alias"(%x) aliases [0] : (!t) -> !t
  husk.op "aten::zero_"(%view) writes [0] : (!t) -> ()
  %unused = husk.op "aten::rand_like"(%x) ordered : (!t) -> !t
  return
}
