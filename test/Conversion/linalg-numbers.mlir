// REQUIRES: python
// RUN: %python %S/../python/upstream.py | FileCheck %s

// Each goes through husk-opt --convert-husk-to-linalg, stock mlir-opt and mlir-runner.
// CHECK: A Llama block, desugared: eager's numbers
// CHECK: A Llama block, fused: eager's numbers
// CHECK: Five formats, desugared: eager's numbers
// CHECK: Five formats, fused: eager's numbers
