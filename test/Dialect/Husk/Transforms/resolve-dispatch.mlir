// RUN: husk-opt %s --husk-resolve-dispatch --split-input-file --verify-diagnostics | FileCheck %s

!base = !husk.object<@Base>
!derived = !husk.object<@Derived>
!heir = !husk.object<@Heir>
!off = !husk.object<@Off>

husk.class @Base {
  husk.handlers __torch_function__ {"add" = [@base_add], "neg" = [@first, @second]}
}
husk.class @Derived bases [@Base] {
  husk.handlers __torch_function__ {"add" = [@derived_add], "sub" = [@derived_sub]}
}
husk.class @Heir bases [@Base] {}
husk.class @Off bases [@Base] {
  husk.attribute "__torch_function__" = #husk.literal<"<disabled>">
}
func.func private @base_add(!base, !derived)
func.func private @derived_add(!base, !derived)
func.func private @derived_sub(!off, !derived)
func.func private @first(!base)
func.func private @second(!heir)

// CHECK-LABEL: @a_class_comes_before_its_bases
// CHECK-NEXT: call @derived_add
// CHECK-NEXT: call @base_add
func.func @a_class_comes_before_its_bases(%a: !base, %b: !derived) {
  husk.dispatch __torch_function__ "add"(%a, %b) : (!base, !derived) -> ()
  husk.dispatch __torch_function__ "add"(%a, %b) after 1 : (!base, !derived) -> ()
  return
}

// CHECK-LABEL: @handlers_are_inherited
// CHECK-NEXT: call @second
func.func @handlers_are_inherited(%a: !heir) {
  husk.dispatch __torch_function__ "neg"(%a) case 1 : (!heir) -> ()
  return
}

// CHECK-LABEL: @a_class_can_turn_the_protocol_off
// CHECK-NEXT: call @derived_sub
func.func @a_class_can_turn_the_protocol_off(%a: !off, %b: !derived) {
  husk.dispatch __torch_function__ "sub"(%a, %b) : (!off, !derived) -> ()
  return
}

// -----

husk.class @A {}
func.func @no_handler(%a: !husk.object<@A>) {
  // expected-error @below {{finds no __torch_dispatch__ left to handle "neg"}}
  husk.dispatch __torch_dispatch__ "neg"(%a) : (!husk.object<@A>) -> ()
  return
}

// -----

husk.class @A {
  // expected-note @below {{defined here}}
  husk.handlers __torch_dispatch__ {}
}
func.func @untraced_operator(%a: !husk.object<@A>) {
  // expected-error @below {{but the trace holds no case 0 of it}}
  husk.dispatch __torch_dispatch__ "neg"(%a) : (!husk.object<@A>) -> ()
  return
}
