// RUN: husk-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{a tensor of rank 2 has 1 strides}}
func.func private @strides(!husk.tensor<2x2xf32, strides [1]>)

// -----

// expected-error @below {{'index' is not a dtype}}
func.func private @dtype(!husk.tensor<2xindex>)

// -----

// expected-error @below {{codes are packed in 1 to 8 bits, not 9}}
func.func private @bits() attributes {layout = #husk.layout<bits = 9, group = 0>}

// -----

// expected-error @below {{the coding "table" cannot have 5 bits}}
func.func private @coding() attributes {layout = #husk.layout<bits = 5, group = 0, coding = "table">}

// -----

// expected-error @below {{a base of 0 and a spacing of 4 could overflow the sums}}
func.func private @spacing() attributes {layout = #husk.layout<bits = 8, group = 0, spacing = 4>}

// -----

func.func @indices(%i: !husk.tensor<2xi32>, %w: !husk.packed<4, 8>) {
  // expected-error @below {{takes i64 indices, not 'i32'}}
  %0 = husk.dequant_rows %i, %w : (!husk.tensor<2xi32>, !husk.packed<4, 8>) -> !husk.tensor<2x8xf32>
  return
}

// -----

func.func @integer_product(%x: !husk.tensor<2x8xi8>, %w: !husk.packed<4, 8>) {
  // expected-error @below {{must give '!husk.tensor<2x4xi32>'}}
  %0 = husk.dequant_matmul %x, %w : (!husk.tensor<2x8xi8>, !husk.packed<4, 8>) -> !husk.tensor<2x4xi8>
  return
}

// -----

func.func @schema(%x: !husk.tensor<2xf32>) {
  // expected-error @below {{needs a name such as "aten::add.Tensor", not "sin"}}
  husk.op "sin"(%x) : (!husk.tensor<2xf32>) -> ()
  return
}

// -----

func.func @writes(%x: !husk.tensor<2xf32>) {
  // expected-error @below {{aliases or writes operand 1, which is not a tensor operand}}
  husk.op "aten::sin_"(%x) writes [1] : (!husk.tensor<2xf32>) -> ()
  return
}

// -----

func.func @extent(%x: !husk.tensor<2xf32>) {
  // expected-error @below {{reads dimension 1 of a tensor of rank 1}}
  %0 = husk.extent %x[1] : !husk.tensor<2xf32>
  return
}

// -----

!codes = !husk.tensor<4x8xi8>
func.func private @recipe(!codes) -> !codes
func.func @recipe_size(%q: !codes) {
  // expected-error @below {{needs tensors of 64 elements from its recipe}}
  %0 = husk.pack 0 @recipe(%q) planes [] : (!codes) -> !husk.packed<8, 8>
  return
}

// -----

func.func @columns(%x: !husk.tensor<2x7xf32>, %w: !husk.packed<4, 8>) {
  // expected-error @below {{needs an input whose last size is 8}}
  %0 = husk.dequant_matmul %x, %w : (!husk.tensor<2x7xf32>, !husk.packed<4, 8>) -> !husk.tensor<2x4xf32>
  return
}

// -----

!x = !husk.tensor<8xf32>
func.func @bias(%x: !x, %w: !husk.packed<4, 8>) {
  // expected-error @below {{needs a bias of 4 x 'f32'}}
  %0 = husk.dequant_matmul %x, %w bias %x : (!x, !husk.packed<4, 8>, !x) -> !husk.tensor<4xf32>
  return
}

// -----

func.func @item_of_many(%t: !husk.tensor<?x2xf32>) {
  // expected-error @below {{takes a tensor of one element}}
  %0 = husk.item %t : !husk.tensor<?x2xf32> -> f64
  return
}

// -----

func.func @item_of_another_kind(%t: !husk.tensor<f32>) {
  // expected-error @below {{can't give 'i64' for 'f32'}}
  %0 = husk.item %t : !husk.tensor<f32> -> i64
  return
}
