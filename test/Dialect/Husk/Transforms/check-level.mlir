// RUN: husk-opt %s --husk-check-level=level=executable --split-input-file --verify-diagnostics

// expected-error @below {{belongs to the level 'objects', not to 'executable'}}
husk.class @A {}

// -----

func.func @main() {
  // expected-error @below {{belongs to the level 'tensors', not to 'executable'}}
  husk.checkpoint
  return
}

// -----

!x = !husk.tensor<1x8xf32>
func.func @main(%x: !x, %w: !husk.packed<8, 8>) {
  // expected-error @below {{belongs to the level 'fused', not to 'executable'}}
  %0 = husk.dequant_matmul %x, %w : (!x, !husk.packed<8, 8>) -> !x
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @below {{belongs to no level of a Husk program}}
  %0 = math.exp %x : f64
  return
}
