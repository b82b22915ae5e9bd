// RUN: husk-opt %s --husk-desugar --split-input-file --verify-diagnostics | FileCheck %s
// test/python/test_object_model.py compares the rest of the protocol with CPython.

!t = !husk.tensor<2x3xf32>
!u = !husk.tensor<3x2xf32, strides [1, 3]>
!l = !husk.literal
husk.class @Tensor { husk.method "sum" [] }

// CHECK-LABEL: @built_in_attributes
// CHECK-SAME: husk.returns = [#husk.literal<"2">, #husk.literal<"torch.Size([2, 3])">, #husk.result<0>]
// CHECK: husk.op "aten::numpy_T"
func.func @built_in_attributes(%x: !t) -> (!l, !l, !u) {
  %two = husk.literal #husk.literal<"2">
  husk.setattr %x "sum" = %two : (!t, !l) -> ()
  husk.store %x["shape"] = %two : !t, !l
  %0 = husk.getattr %x "sum" : (!t) -> !l
  %1 = husk.getattr %x "shape" : (!t) -> !l
  %2 = husk.getattr %x "T" : (!t) -> !u
  husk.delattr %x "sum" : (!t) -> ()
  husk.erase %x["shape"] : !t
  return %0, %1, %2 : !l, !l, !u
}

// -----

func.func @read_only(%x: !husk.tensor<2xf32>, %one: i64) {
  // expected-error @below {{AttributeError: attribute 'T' of 'torch._C.TensorBase' objects is not writable}}
  husk.setattr %x "T" = %one : (!husk.tensor<2xf32>, i64) -> ()
  return
}

// -----

!l = !husk.literal
func.func private @left(%x: !husk.any) -> !l {
  %0 = husk.literal #husk.literal<"left">
  return %0 : !l
}
func.func private @right(%x: !husk.any) -> !l {
  %0 = husk.literal #husk.literal<"right">
  return %0 : !l
}
husk.class @Left { husk.handlers __torch_dispatch__ {"f" = [@left]} }
husk.class @Right { husk.handlers __torch_dispatch__ {"f" = [@right]} }
husk.class @ByOrder bases [@Left, @Right] { husk.handlers __torch_dispatch__ inherits mro {} }
husk.class @ByCopy bases [@Left, @Right] { husk.handlers __torch_dispatch__ inherits copy {} }

// CHECK-LABEL: @inherited_tables
// CHECK-SAME: husk.returns = [#husk.literal<"left">, #husk.literal<"right">]
func.func @inherited_tables() -> (!l, !l) {
  %a = husk.new : !husk.object<@ByOrder>
  %b = husk.new : !husk.object<@ByCopy>
  %0 = husk.dispatch __torch_dispatch__ "f"(%a) : (!husk.object<@ByOrder>) -> !l
  %1 = husk.dispatch __torch_dispatch__ "f"(%b) : (!husk.object<@ByCopy>) -> !l
  return %0, %1 : !l, !l
}

// -----

!l = !husk.literal
func.func private @decline(%x: !husk.any, %y: !husk.any) -> !l {
  %0 = husk.literal #husk.literal<"NotImplemented">
  return %0 : !l
}
func.func private @accept(%x: !husk.any, %y: !husk.any) -> !l {
  %0 = husk.literal #husk.literal<"accepted">
  return %0 : !l
}
husk.class @Base { husk.handlers __torch_function__ {"f" = [@accept]} }
husk.class @Shy bases [@Base] { husk.handlers __torch_function__ {"f" = [@decline]} }

// CHECK-LABEL: @not_implemented
// CHECK-SAME: [#husk.literal<"accepted">, #husk.literal<"TypeError: no __torch_function__ handles 'f'">]
func.func @not_implemented() -> (!l, !l) {
  %a = husk.new : !husk.object<@Base>
  %b = husk.new : !husk.object<@Shy>
  %0 = husk.dispatch __torch_function__ "f"(%a, %b) : (!husk.object<@Base>, !husk.object<@Shy>) -> !l
  %1 = husk.try {
    %2 = husk.dispatch __torch_function__ "f"(%b, %b) : (!husk.object<@Shy>, !husk.object<@Shy>) -> !l
    husk.yield %2 : !l
  } except "TypeError" {
  ^bb0(%error: !l):
    husk.yield %error : !l
  } : !l
  return %0, %1 : !l, !l
}
