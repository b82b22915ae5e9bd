// Each executable of the compiler is this file, with another HUSK_TOOL.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tools.h"

int main(int argc, char **argv) { return husk::HUSK_TOOL(argc, argv); }
