// RUN: husk-opt %s --split-input-file --verify-diagnostics

!x = !husk.tensor<4x8xf32>
func.func @unknown_function(%x: !x) {
  %0 = husk.map (%x) offsets [-1] views [!x] : (!x) -> !x {
  ^bb0(%row: vector<8xf32>):
    // expected-error @below {{can't be a part of a husk.map in this form}}
    %1 = math.sin %row : vector<8xf32>
    husk.yield %1 : vector<8xf32>
  }
  return
}

// -----

!x = !husk.tensor<4x8xbf16>
func.func @narrow_arithmetic(%x: !x) {
  %0 = husk.map (%x) offsets [-1] views [!x] : (!x) -> !x {
  ^bb0(%row: vector<8xbf16>):
    // expected-error @below {{can't be a part of a husk.map in this form}}
    %1 = arith.addf %row, %row : vector<8xbf16>
    husk.yield %1 : vector<8xbf16>
  }
  return
}

// -----

!x = !husk.tensor<4x8xf32>
func.func @other_row(%x: !x) {
  // expected-error @below {{needs a body that yields 'vector<16xf32>'}}
  %0 = husk.map (%x) offsets [-1] views [!x] : (!x) -> !husk.tensor<4x16xf32> {
  ^bb0(%row: vector<8xf32>):
    husk.yield %row : vector<8xf32>
  }
  return
}

// -----

!x = !husk.tensor<4x8xf32>
func.func @outside(%x: !x) {
  // expected-error @below {{at 1 in}}
  %0 = husk.map (%x) offsets [1] views [!x] : (!x) -> !x {
  ^bb0(%row: vector<8xf32>):
    husk.yield %row : vector<8xf32>
  }
  return
}

// -----

!q = !husk.tensor<1x4x1x16xf32>
!k = !husk.tensor<1x3x9x16xf32>
func.func @heads(%q: !q, %k: !k) {
  // expected-error @below {{a multiple of that of the keys}}
  %0 = husk.attention %q, %k, %k : (!q, !k, !k) -> !q
  return
}

// -----

!q = !husk.tensor<1x4x1x16xf32>
!k = !husk.tensor<1x2x9x16xf32>
func.func @mask(%q: !q, %k: !k, %mask: !husk.tensor<8xf32>) {
  // expected-error @below {{a mask that can be broadcast to the scores}}
  %0 = husk.attention %q, %k, %k mask %mask : (!q, !k, !k, !husk.tensor<8xf32>) -> !q
  return
}

// -----

// expected-error @below {{has the unknown attribute "husk.sate"}}
func.func private @misspelt(%x: !husk.tensor<f32> {husk.sate})

// -----

// expected-error @below {{has "husk.returns", which must be a list of objects, literals and results}}
func.func private @no_such_result() attributes {husk.returns = [#husk.result<0>]}

// -----

func.func @group(%x: !husk.tensor<4xf32>) {
  // expected-error @below {{must hold maps and writes of rows, or products}}
  husk.group {
    %y = husk.op "aten::sin"(%x) : (!husk.tensor<4xf32>) -> !husk.tensor<4xf32>
    husk.yield
  }
  return
}

// -----

!rows = !husk.tensor<2x4xf32>
func.func @put_rows(%x: !rows, %cache: !husk.tensor<9x4xf32>, %at: !husk.tensor<3xi64>) {
  husk.group {
    // expected-error @below {{needs a source like the target, with a row for each index}}
    husk.put_rows %x offset -1 view !rows into %cache[0] at %at
        : !rows, !husk.tensor<9x4xf32>, !husk.tensor<3xi64>
    husk.yield
  }
  return
}

// -----

!x = !husk.tensor<4x8xf32>
func.func @product_of_subscripts(%x: !x) {
  %0 = husk.decode %x by 8 x 8 from (%x) : (!x, !x) -> !x {
  ^bb0(%row: index, %column: index, %own: tensor<4x8xf32>):
    // expected-error @below {{can't be a part of a husk.decode in this form}}
    %1 = arith.muli %row, %column : index
    %2 = tensor.extract %own[%row, %1] : tensor<4x8xf32>
    husk.yield %2 : f32
  }
  return
}

// -----

// expected-error @below {{a book has 4 or 8 columns, and 0, 7 or 8 signs}}
#book = #husk.book<columns = 3, bits = 8>

// -----

// expected-error @below {{planes with codes need groups, and runs of them}}
#layout = #husk.layout<bits = 4, group = 0, coded_scale = #husk.coded<bits = 6, scale = f16>>

// -----

!x = !husk.tensor<4x8xf32>
!ends = !husk.tensor<3xi32>
func.func @unpadded_matrices(%x: !x, %w: !husk.packed<24, 8>, %ends: !ends) {
  // expected-error @below {{needs 3 matrices of equally many rows, each padded to a multiple of 32, but has 24 rows}}
  %0 = husk.routed_matmul %x, %w by %ends : (!x, !husk.packed<24, 8>, !ends) -> !x
  return
}

// -----

!x = !husk.tensor<4x8xf32>
!ends = !husk.tensor<3xi64>
func.func @wide_ends(%x: !x, %w: !husk.packed<96, 8>, %ends: !ends) {
  // expected-error @below {{needs a known number of i32 ends on cpu}}
  %0 = husk.routed_matmul %x, %w by %ends : (!x, !husk.packed<96, 8>, !ends) -> !x
  return
}

// -----

!q = !husk.tensor<1x2x1x16xf32>
!scales = !husk.tensor<1x2x1x1xf32>
func.func @scaled_floats(%q: !q, %s: !scales) {
  // expected-error @below {{i8 beside its f32 scales}}
  %0 = husk.attention %q, %q, %q times(%s, %s) : (!q, !q, !q, !scales, !scales) -> !q
  return
}

// -----

!q = !husk.tensor<1x2x1x16xf32, device "cuda">
func.func @causal_on_a_gpu(%q: !q) {
  // expected-error @below {{has no kernel, and so can't be causal}}
  %0 = husk.attention %q, %q, %q causal : (!q, !q, !q) -> !q
  return
}
