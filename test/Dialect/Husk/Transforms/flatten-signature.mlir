// RUN: husk-opt %s --husk-flatten-signature --split-input-file --verify-diagnostics | FileCheck %s

!t = !husk.tensor<2xf32>
!box = !husk.object<@Box, !t>

// CHECK: husk.guard @Box {"bits" = #husk.literal<"4">}
// CHECK: husk.guard @box of @Box : !husk.tensor<2xf32> {"used" = @used, "unused" = @unused}
// CHECK: husk.guard @used of @Tensor
// CHECK: husk.guard @unused of @Tensor
// CHECK-NOT: @unreachable
husk.class @Tensor {}
husk.class @Box bases [@Tensor] { husk.attribute "bits" = #husk.literal<"4"> }
husk.instance state @box of @Box : !box {"used" = @used, "unused" = @unused}
husk.instance state @used of @Tensor : !t {}
husk.instance state @unused of @Tensor : !t {}
husk.instance @unreachable of @Tensor : !t {}

// CHECK: husk.rebuild @new0 of @Box from #husk.result<0> wrapper "cpu"
// CHECK: husk.writeback @box erase ["unused"] {"last" = @new0}
// CHECK: husk.writeback @new0 {"used" = #husk.result<0>}
// CHECK: func.func @main(%[[USED:[^:]*]]: !husk.tensor<2xf32> {husk.source = @used, husk.state}) -> !husk.tensor<2xf32>
// CHECK-SAME: husk.returns = [@new0, @box]
// CHECK-NEXT: %[[SINE:.*]] = husk.op "aten::sin"(%[[USED]])
// CHECK-NEXT: return %[[SINE]]
func.func @main(%argument: !box {husk.instance = @box}) -> (!box, !box) {
  %box = husk.input @box : !box
  %used = husk.input @used : !t
  %sine = husk.op "aten::sin"(%used) : (!t) -> !t
  %new = husk.new wrapper(%sine : !t) : !box
  husk.erase %box["unused"] : !box
  husk.store %box["last"] = %new : !box, !box
  husk.store %new["used"] = %sine : !box, !t
  return %new, %box : !box, !box
}

// -----

husk.class @A {}
func.func @unresolved() {
  %a = husk.new : !husk.object<@A>
  // expected-error @below {{run --husk-resolve-attributes first}}
  %0 = husk.getattr %a "k" : (!husk.object<@A>) -> i64
  return
}
