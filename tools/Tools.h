// The entry points of the compiler's executables.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TOOLS_TOOLS_H
#define HUSK_TOOLS_TOOLS_H

namespace husk {

int runCompile(int argc, char **argv);
int runLspServer(int argc, char **argv);
int runOpt(int argc, char **argv);

} // namespace husk

#endif // HUSK_TOOLS_TOOLS_H
