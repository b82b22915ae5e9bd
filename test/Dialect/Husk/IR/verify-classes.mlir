// RUN: husk-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{has the base @Missing, which is not a class}}
husk.class @A bases [@Missing] {}

// -----

// expected-error @below {{inherits from itself}}
husk.class @A bases [@B] {}
husk.class @B bases [@A] {}

// -----

husk.class @A {}
husk.class @B bases [@A] {}
// expected-error @below {{has no consistent method resolution order for the bases [@A, @B]}}
husk.class @C bases [@A, @B] {}

// -----

husk.class @A {
  // expected-note @below {{first defined here}}
  husk.method "m" []
  // expected-error @below {{defines "m" a second time}}
  husk.attribute "m" = #husk.literal<"1">
}

// -----

husk.class @A {
  // expected-error @below {{refers to @A, which is not a function}}
  husk.method "m" [@A]
}

// -----

husk.class @A {
  // expected-error @below {{refers to @A, which is not a function}}
  husk.descriptor "d" get [] delete [@A]
}

// -----

husk.class @A {
  // expected-error @below {{needs a list of functions for "aten.mm.default"}}
  husk.handlers __torch_dispatch__ {"aten.mm.default" = 1}
}

// -----

// expected-error @below {{refers to @Missing, which is not a class}}
husk.instance @a of @Missing : !husk.object<@Missing> {}

// -----

husk.class @A {}
// expected-error @below {{has two entries for "k"}}
husk.instance @a of @A : !husk.object<@A> {"k" = @a, "k" = @a}

// -----

husk.class @A {}
// expected-error @below {{refers to @b, which is not an instance or a literal}}
husk.instance @a of @A : !husk.object<@A> {"k" = @b}

// -----

husk.class @A {}
func.func @tensor_without_data() {
  // expected-error @below {{takes data if and only if it creates a tensor}}
  %0 = husk.new : !husk.object<@A, !husk.tensor<2xf32>>
  return
}

// -----

// expected-error @below {{refers to @missing, which is not a guarded or rebuilt object}}
husk.writeback @missing {}
