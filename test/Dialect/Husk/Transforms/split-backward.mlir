// RUN: husk-opt %s --split-input-file --husk-split-backward | FileCheck %s --check-prefix=FORWARD
// RUN: husk-opt %s --split-input-file --husk-split-backward=tangents=0 --husk-fuse | FileCheck %s --check-prefix=BACKWARD

!row = !husk.tensor<4x8xf32>
!codes = !husk.tensor<16x8xi8>
!dense = !husk.tensor<16x8xf32>
!turned = !husk.tensor<8x16xf32, strides [1, 8]>
!wide = !husk.tensor<4x16xf32>

// The codes are saved in the place of the weight, and the product is transposed.
// FORWARD-LABEL: @weight(
// FORWARD-SAME: %[[CODES:[^:]*]]: !husk.tensor<16x8xi8>
// FORWARD-SAME: husk.outputs = array<i64: 0>
// FORWARD-SAME: husk.saved = array<i64: 1>
// FORWARD-NOT: grad
// FORWARD: return %{{.*}}, %[[CODES]] :
// BACKWARD-LABEL: @weight(
// BACKWARD-SAME: {husk.state}
// BACKWARD-SAME: {husk.tangent}
// BACKWARD: %[[PACKED:.*]] = husk.pack {{.*}} -> !husk.packed<16, 8>
// BACKWARD: husk.dequant_matmul %{{.*}}, %[[PACKED]] transposed
func.func @weight(%q: !codes {husk.state}, %x: !row) -> !wide attributes {husk.returns = [#husk.result<0>]} {
  %w = husk.op "aten::_to_copy"(%q, f32) : (!codes) -> !dense
  %t = husk.op "aten::t"(%w) aliases [0] : (!dense) -> !turned
  %y = husk.op "aten::mm"(%x, %t) grad : (!row, !turned) -> !wide
  %dy = husk.tangents(%y) : (!wide) -> !wide
  %back = husk.op "aten::t"(%t) aliases [0] : (!turned) -> !dense
  %dx = husk.op "aten::mm"(%dy, %back) : (!wide, !dense) -> !row
  husk.gradients(%dx) : !row
  return %y : !wide
}

// -----

!t = !husk.tensor<8xf32>

// What is cheap to get from a saved tensor is not saved too.
// FORWARD-LABEL: @cheap(
// FORWARD-SAME: %[[X:[^:]*]]:
// FORWARD: return %{{[^,]*}}, %[[X]] :
// BACKWARD-LABEL: @cheap(
// BACKWARD: husk.op "aten::silu"
// BACKWARD-NEXT: husk.op "aten::cos"
func.func @cheap(%x: !t) -> !t attributes {husk.returns = [#husk.result<0>]} {
  %s = husk.op "aten::silu"(%x) grad : (!t) -> !t
  %y = husk.op "aten::sin"(%s) grad : (!t) -> !t
  %dy = husk.tangents(%y) : (!t) -> !t
  %c = husk.op "aten::cos"(%s) : (!t) -> !t
  %ds = husk.op "aten::mul.Tensor"(%dy, %c) : (!t, !t) -> !t
  %dx = husk.op "aten::silu_backward"(%ds, %x) : (!t, !t) -> !t
  husk.gradients(%dx) : !t
  return %y : !t
}

// -----

!t = !husk.tensor<8xf32>

// A checkpoint keeps its input and its random numbers.
// FORWARD-LABEL: @checkpoint(
// FORWARD-SAME: %[[X:[^:]*]]:
// FORWARD-NOT: husk.checkpoint
// FORWARD: %[[NOISE:.*]] = husk.op "aten::rand_like"
// FORWARD: return %{{[^,]*}}, %[[NOISE]], %[[X]] :
// BACKWARD-LABEL: @checkpoint(
// BACKWARD-NOT: rand_like
// BACKWARD: husk.op "aten::cumsum"
func.func @checkpoint(%x: !t) -> !t attributes {husk.returns = [#husk.result<0>]} {
  husk.checkpoint
  %sums = husk.op "aten::cumsum"(%x, 0) grad : (!t) -> !t
  %noise = husk.op "aten::rand_like"(%x) ordered : (!t) -> !t
  %y = husk.op "aten::atan2"(%sums, %noise) grad : (!t, !t) -> !t
  husk.checkpoint end
  %dy = husk.tangents(%y) : (!t) -> !t
  %dx = husk.op "aten::addcdiv"(%dy, %sums, %noise) : (!t, !t, !t) -> !t
  husk.gradients(%dx) : !t
  return %y : !t
}

// -----

!t = !husk.tensor<8xf32>

// The second output gets no gradient: nothing is divided, and %b gets none.
// FORWARD-LABEL: @absent(
// BACKWARD-LABEL: @absent(
// BACKWARD-SAME: husk.returns = [#husk.result<0>, #husk.literal<"None">]
// BACKWARD-NOT: aten::div
// BACKWARD: %[[DA:.*]] = husk.op "aten::neg"
// BACKWARD-NEXT: return %[[DA]] :
func.func @absent(%a: !t, %b: !t) -> (!t, !t) attributes {husk.returns = [#husk.result<0>, #husk.result<1>]} {
  %y = husk.op "aten::neg"(%a) grad : (!t) -> !t
  %z = husk.op "aten::div.Tensor"(%a, %b) grad : (!t, !t) -> !t
  %dy, %dz = husk.tangents(%y, %z) : (!t, !t) -> (!t, !t)
  %part = husk.op "aten::div.Tensor"(%dz, %b) : (!t, !t) -> !t
  %db = husk.op "aten::mul.Tensor"(%part, %z) : (!t, !t) -> !t
  %rest = husk.op "aten::neg"(%dy) : (!t) -> !t
  %da = husk.op "aten::add.Tensor"(%part, %rest) : (!t, !t) -> !t
  husk.gradients(%da, %db) : !t, !t
  return %y, %z : !t, !t
}
