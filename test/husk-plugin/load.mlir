// REQUIRES: plugin
// RUN: mlir-opt %s --load-dialect-plugin=%plugin --pass-pipeline="builtin.module(husk-desugar)" | FileCheck %s

husk.class @A { husk.attribute "bits" = #husk.literal<"4"> }

// CHECK: func.func @main() {{.*}}husk.returns = [#husk.literal<"4">]
func.func @main() -> !husk.literal {
  %a = husk.new : !husk.object<@A>
  %0 = husk.getattr %a "bits" : (!husk.object<@A>) -> !husk.literal
  return %0 : !husk.literal
}
