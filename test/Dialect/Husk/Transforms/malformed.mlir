// RUN: husk-opt %s --husk-resolve-attributes=max-steps=1000 --split-input-file --verify-diagnostics

!box = !husk.object<@Box, !husk.tensor<2xf32>>
husk.class @Box { husk.handlers __torch_dispatch__ {"f" = [@forward]} }
husk.instance @box of @Box : !box {"payload" = @box}
// expected-error @below {{@forward runs without end; a wrapper may hold itself}}
func.func private @forward(%self: !husk.any) {
  %0 = husk.getattr %self "payload" : (!husk.any) -> !husk.any
  husk.dispatch __torch_dispatch__ "f"(%0) : (!husk.any) -> ()
  return
}
func.func @holds_itself(%box: !box {husk.instance = @box}) {
  husk.dispatch __torch_dispatch__ "f"(%box) : (!box) -> ()
  return
}

// -----

func.func @unknown_class(%x: !husk.tensor<2xf32>) {
  // expected-error @below {{@Missing is not a class}}
  %0 = husk.getattr %x "k" : (!husk.tensor<2xf32>) -> !husk.object<@Missing>
  return
}

// -----

husk.class @A { husk.attribute "k" = #husk.literal<"1"> }
func.func @attribute_of_a_literal() {
  %a = husk.new : !husk.object<@A>
  %0 = husk.getattr %a "k" : (!husk.object<@A>) -> !husk.any
  // expected-error @below {{needs a tensor or an object, but finds '!husk.literal'}}
  %1 = husk.getattr %0 "k" : (!husk.any) -> !husk.any
  return
}

// -----

husk.class @A {}
func.func @other_region() {
  %a = husk.new : !husk.object<@A>
  // expected-error @below {{but not scf.execute_region}}
  scf.execute_region {
    husk.delattr %a "k" : (!husk.object<@A>) -> ()
    scf.yield
  }
  return
}
