// RUN: husk-opt %s --husk-fuse-dequant-matmul --husk-drop-dead-ops --cse --split-input-file | FileCheck %s
// RUN: husk-opt %s --husk-fuse-dequant-matmul --husk-drop-dead-ops --husk-to-cpu --split-input-file | FileCheck %s --check-prefix=CPU

!x = !husk.tensor<?x32xf32>
!y = !husk.tensor<?x4xf32>
!q = !husk.tensor<4x32xi64>
!t = !husk.tensor<4x16xf32>
!w = !husk.tensor<4x32xf32>
!wt = !husk.tensor<32x4xf32, strides [1, 32]>

// CHECK-LABEL: @a_table_for_each_row
// CHECK: husk.decode %{{.*}} by 4 x 32
// CHECK-NEXT: ^bb0(%[[ROW:.*]]: index, %[[COLUMN:.*]]: index, %[[Q:.*]]: tensor<4x32xi64>, %[[T:.*]]: tensor<4x16xf32>)
// CHECK: %[[CODE:.*]] = tensor.extract %[[Q]][%[[ROW]], %[[COLUMN]]]
// CHECK: %[[AT:.*]] = husk.position %[[CODE]] in 16
// CHECK: %[[ENTRY:.*]] = tensor.extract %[[T]][%[[ROW]], %[[AT]]]
// CHECK: %[[CURVED:.*]] = math.tanh %[[ENTRY]]
// CHECK: husk.yield %[[CURVED]]
// CHECK-NOT: husk.op
// CHECK: return
// CPU-LABEL: @a_table_for_each_row
// CPU-DAG: husk.launch @{{.*}}decode0_tiles
// CPU-DAG: husk.launch @{{.*}}decode0_row
module attributes {husk.layouts = [#husk.obstacle<TooManyValues>]} {
  func.func @a_table_for_each_row(%x: !x, %q: !q {husk.state}, %t: !t {husk.state}) -> !y {
    %0 = husk.op "aten::gather"(%t, 1, %q) : (!t, !q) -> !w
    %1 = husk.op "aten::tanh"(%0) : (!w) -> !w
    %2 = husk.op "aten::t"(%1) aliases [0] : (!w) -> !wt
    %3 = husk.op "aten::mm"(%x, %2) : (!x, !wt) -> !y
    return %3 : !y
  }
}

// -----

!x = !husk.tensor<8x8xf32>
!q = !husk.tensor<8x8xi8>

// The last bit of the sine could move the result by a whole step.
// CHECK-LABEL: @a_jump_after_a_curve
// CHECK-SAME: "aten::floor"
// CHECK-NOT: husk.decode
// CHECK: "aten::mm"
module attributes {husk.layouts = [#husk.obstacle<TooManyValues>]} {
  func.func @a_jump_after_a_curve(%x: !x, %q: !q {husk.state}) -> !x {
    %0 = husk.op "aten::sin"(%q) : (!q) -> !x
    %1 = husk.op "aten::floor"(%0) : (!x) -> !x
    %2 = husk.op "aten::mm"(%x, %1) : (!x, !x) -> !x
    return %2 : !x
  }
}
