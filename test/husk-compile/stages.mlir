// RUN: husk-compile %s --emit=desugared | FileCheck %s --check-prefix=DESUGARED
// RUN: husk-compile %s --emit=fused | FileCheck %s --check-prefix=FUSED
// RUN: husk-compile %s --emit=kernels | FileCheck %s --check-prefix=KERNELS
// RUN: husk-compile %s --emit=assembly | FileCheck %s --check-prefix=ASSEMBLY
// RUN: rm -rf %t && mkdir %t && husk-compile %s -o %t/program.bin
// RUN: flatc --json --raw-binary -o %t %S/../../include/husk/Schema/Husk.fbs -- %t/program.bin
// RUN: FileCheck %s --check-prefix=PROGRAM < %t/program.json
// RUN: not husk-compile %t.absent 2>&1 | FileCheck %s --check-prefix=ABSENT

// The registered pipelines give the same.
// RUN: husk-compile %s --emit=kernels --freeze --precision=exact | husk-opt > %t.tool
// RUN: husk-opt %s --husk-compile="freeze precision=exact" | diff %t.tool -
// RUN: husk-opt %s --husk-desugar --husk-fuse --husk-optimize --husk-lower="freeze precision=exact" \
// RUN:   | diff %t.tool -

// DESUGARED-NOT: husk.class
// DESUGARED: func.func @main
// DESUGARED-SAME: husk.source = @codes
// DESUGARED-NEXT: "aten::_to_copy"
// DESUGARED-NEXT: "aten::mm"
// FUSED: husk.dequant_matmul
// KERNELS: husk.launch @kernels::@multiply_f32_int8
// So tiny a weight is multiplied in floats.
// ASSEMBLY: {"multiply_f32_int8_exact":"{{.*}}","prepare_f32_int8_exact":"
// PROGRAM: guards: [
// PROGRAM: name: "Int8"
// PROGRAM: name: "codes"
// PROGRAM-NEXT: type: {
// PROGRAM-NEXT: dtype: "I8"
// PROGRAM: kernel: "multiply_f32_int8_exact"
// PROGRAM: executable: [
// ABSENT: error: cannot open input file

!x = !husk.tensor<2x8xf32>
!y = !husk.tensor<2x4xf32>
!q = !husk.tensor<8x4xi8>
!dense = !husk.tensor<8x4xf32>
!w = !husk.object<@Int8, !dense>

module attributes {husk.layouts = [#husk.layout<bits = 8, group = 0, base = 0>]} {
  husk.class @Tensor {}
  husk.class @Int8 bases [@Tensor] {
    husk.handlers __torch_dispatch__ {"aten.mm.default" = [@mm]}
  }
  husk.instance @x of @Tensor : !x {}
  husk.instance state @w of @Int8 : !w {"codes" = @codes}
  husk.instance state @codes of @Tensor : !q {}

  func.func private @mm(%x: !x, %w: !w) -> !y {
    %codes = husk.getattr %w "codes" : (!w) -> !q
    %dense = husk.op "aten::_to_copy"(%codes, f32) : (!q) -> !dense
    %y = husk.op "aten::mm"(%x, %dense) : (!x, !dense) -> !y
    return %y : !y
  }

  func.func @main(%x: !x {husk.instance = @x}, %w: !w {husk.instance = @w}) -> !y {
    %y = husk.dispatch __torch_dispatch__ "aten.mm.default"(%x, %w) : (!x, !w) -> !y
    return %y : !y
  }
}
