// Every pass, for the generated reference.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

include "husk/Conversion/Passes.td"
include "husk/Dialect/Husk/Transforms/Passes.td"
