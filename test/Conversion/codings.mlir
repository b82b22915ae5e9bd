// RUN: husk-opt %s --husk-to-cpu=cpu=x86_64:haswell --split-input-file | FileCheck %s

!x = !husk.tensor<?x64xf32>
!y = !husk.tensor<?x40xf32>
!q = !husk.tensor<40x64xi8>
!w = !husk.packed<40, 64>
#table = #husk.layout<bits = 4, group = 32, coding = "table", scale = bf16, order = true>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// Each weight has its own order, so these products share no preparation.
// CHECK-LABEL: @table_with_an_order
// CHECK-COUNT-2: husk.launch @kernels::@prepare_f32_table4_g32_order
// CHECK: func.func @prepare_f32_table4_g32_order(
// CHECK: vector.gather
// CHECK: func.func @multiply_f32_table4_g32_scale_bf16_order(
// CHECK: "llvm.x86.avx2.pshuf.b"
func.func @table_with_an_order(%x: !x, %a: !q, %b: !q) -> (!y, !y) {
  %v = husk.pack 0 @recipe(%a) as #table planes [] : (!q) -> !w
  %w = husk.pack 1 @recipe(%b) as #table planes [] : (!q) -> !w
  %0 = husk.dequant_matmul %x, %v : (!x, !w) -> !y
  %1 = husk.dequant_matmul %x, %w : (!x, !w) -> !y
  return %0, %1 : !y, !y
}

// -----

!x = !husk.tensor<3x64xi8>
!y = !husk.tensor<3x40xi32>
!q = !husk.tensor<40x64xi8>
!w = !husk.packed<40, 64>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// CHECK-LABEL: @integer_product
// CHECK: func.func @multiply_i8_int8m128(
// CHECK-NOT: f32
// CHECK: return
func.func @integer_product(%x: !x, %q: !q) -> !y {
  %w = husk.pack 0 @recipe(%q) as #husk.layout<bits = 8, group = 0, base = -128> planes [] : (!q) -> !w
  %0 = husk.dequant_matmul %x, %w : (!x, !w) -> !y
  return %0 : !y
}

// -----

!i = !husk.tensor<?x3xi64>
!y = !husk.tensor<?x3x64xbf16>
!q = !husk.tensor<40x64xf8E4M3FN>
!w = !husk.packed<40, 64>

func.func private @recipe(%q: !q) -> !q {
  return %q : !q
}

// CHECK-LABEL: @rows
// CHECK: %[[Y:.*]] = husk.alloc
// CHECK: husk.launch @kernels::@rows_bf16_e4m3({{.*}} outs(%[[Y]] :
// CHECK: func.func @rows_bf16_e4m3(
// CHECK: arith.extf {{.*}} : vector<8xf16> to vector<8xf32>
func.func @rows(%i: !i, %q: !q) -> !y {
  %w = husk.pack 0 @recipe(%q) as #husk.layout<bits = 8, group = 0, coding = "e4m3"> planes [] : (!q) -> !w
  %0 = husk.dequant_rows %i, %w : (!i, !w) -> !y
  return %0 : !y
}
