// Every op of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

include "husk/Dialect/Husk/IR/BoundaryOps.td"
include "husk/Dialect/Husk/IR/ClassOps.td"
include "husk/Dialect/Husk/IR/DecodeOps.td"
include "husk/Dialect/Husk/IR/GradientOps.td"
include "husk/Dialect/Husk/IR/ObjectOps.td"
include "husk/Dialect/Husk/IR/KernelOps.td"
