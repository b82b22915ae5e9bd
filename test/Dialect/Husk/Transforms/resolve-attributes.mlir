// RUN: husk-opt %s --husk-resolve-attributes --split-input-file --verify-diagnostics | FileCheck %s

!a = !husk.object<@A>
!l = !husk.literal

husk.class @A {
  husk.attribute "shadowed" = #husk.literal<"class">
  husk.attribute "shared" = #husk.literal<"class">
  husk.descriptor "strong" get [@get] set []
  husk.descriptor "weak" get [@get]
}
husk.instance @a of @A : !a {
  "shadowed" = #husk.literal<"own">, "strong" = #husk.literal<"own">, "weak" = #husk.literal<"own">}
func.func private @get(%self: !a) -> !l {
  %0 = husk.literal #husk.literal<"getter">
  return %0 : !l
}

// CHECK-LABEL: @order_of_lookup
// CHECK-DAG: %[[OWN:.*]] = husk.literal <"own">
// CHECK-DAG: %[[CLASS:.*]] = husk.literal <"class">
// CHECK-DAG: %[[GETTER:.*]] = husk.literal <"getter">
// CHECK: return %[[OWN]], %[[CLASS]], %[[GETTER]], %[[OWN]]
func.func @order_of_lookup(%a: !a {husk.instance = @a}) -> (!l, !l, !l, !l) {
  %0 = husk.getattr %a "shadowed" : (!a) -> !l
  %1 = husk.getattr %a "shared" : (!a) -> !l
  %2 = husk.getattr %a "strong" : (!a) -> !l
  %3 = husk.getattr %a "weak" : (!a) -> !l
  return %0, %1, %2, %3 : !l, !l, !l, !l
}

// -----

!t = !husk.tensor<2xf32>
!bottom = !husk.object<@Bottom>

husk.class @Top { husk.method "step" [] }
husk.class @Left bases [@Top] {}
husk.class @Right bases [@Top] { husk.method "step" [@right] }
husk.class @Bottom bases [@Left, @Right] {}
func.func private @right(%self: !bottom) -> !t {
  %0 = husk.getattr %self "payload" : (!bottom) -> !t
  %1 = husk.op "aten::sin"(%0) : (!t) -> !t
  return %1 : !t
}

// An object that does not escape leaves no store.
// CHECK-LABEL: @method_in_a_diamond
// CHECK-SAME: (%[[X:.*]]: !husk.tensor
// CHECK-NEXT: husk.new
// CHECK-NEXT: %[[Y:.*]] = husk.op "aten::sin"(%[[X]])
// CHECK-NEXT: return %[[Y]]
func.func @method_in_a_diamond(%x: !t) -> !t {
  %object = husk.new : !bottom
  husk.setattr %object "payload" = %x : (!bottom, !t) -> ()
  %0 = husk.call_method %object "step" : (!bottom) -> !t
  return %0 : !t
}

// -----

!a = !husk.object<@A>
husk.class @A {}
husk.instance @a of @A : !a {"old" = #husk.literal<"1">}

// CHECK-LABEL: @only_net_changes_remain
// CHECK-SAME: %{{.*}}: i64, %[[LAST:.*]]: i64)
// CHECK-NEXT: %[[A:.*]] = husk.input @a
// CHECK-NEXT: husk.erase %[[A]]["old"]
// CHECK-NEXT: husk.store %[[A]]["count"] = %[[LAST]]
// CHECK-NEXT: return
func.func @only_net_changes_remain(%a: !a {husk.instance = @a}, %first: i64, %last: i64) {
  husk.setattr %a "count" = %first : (!a, i64) -> ()
  husk.setattr %a "count" = %last : (!a, i64) -> ()
  husk.store %a["temporary"] = %first : !a, i64
  husk.erase %a["temporary"] : !a
  husk.erase %a["old"] : !a
  return
}

// -----

husk.class @A {}
func.func @missing() {
  %a = husk.new : !husk.object<@A>
  // expected-error @below {{AttributeError: 'A' object has no attribute 'k'}}
  %0 = husk.getattr %a "k" : (!husk.object<@A>) -> i64
  return
}

// -----

husk.class @A { husk.attribute "bits" = #husk.literal<"4"> }
func.func @other_than_traced() {
  %a = husk.new : !husk.object<@A>
  %0 = husk.getattr %a "bits" : (!husk.object<@A>) -> !husk.literal
  // expected-error @below {{finds "4", but the trace saw "8"}}
  husk.expect %0 = #husk.literal<"8">
  return
}

// -----

// expected-error @below {{RecursionError: @again runs without end}}
func.func private @again() {
  func.call @again() : () -> ()
  return
}
func.func @recursion() {
  func.call @again() : () -> ()
  return
}
