// RUN: husk-opt %s --split-input-file --husk-split-backward=tangents=0 --verify-diagnostics

// expected-error @below {{has 0 tangents, and so no number 0}}
func.func @inference() {
  return
}

// -----

!t = !husk.tensor<8xf32>
func.func @no_end(%x: !t) {
  // expected-error @below {{be followed by one husk.gradients}}
  %dx = husk.tangents(%x) : (!t) -> !t
  return
}

// -----

!t = !husk.tensor<8xf32>
func.func @returns_a_gradient(%x: !t) -> !t {
  // expected-error @below {{is in the backward pass, and yet returned}}
  %dx = husk.tangents(%x) : (!t) -> !t
  husk.gradients(%dx) : !t
  return %dx : !t
}

// -----

func.func @other_sizes(%x: !husk.tensor<8xf32>) {
  // expected-error @below {{must give '!husk.tensor<8xf32>', not '!husk.tensor<4xf32>'}}
  %dx = husk.tangents(%x) : (!husk.tensor<8xf32>) -> !husk.tensor<4xf32>
  return
}
