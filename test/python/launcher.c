// Runs generated kernels in a process that has nothing mapped beside their
// buffers, so that any access out of bounds faults. It needs no C library, and
// so no cross toolchain but clang.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
// Standard input is commands of three 64-bit words: what to do, and two
// arguments. See machine.py.

enum { Exit, Map, Read, Call, Write };

#ifdef __aarch64__
enum { SysRead = 63, SysWrite = 64, SysExit = 93, SysMmap = 222 };

static long callSystem(long number, long a, long b, long c, long d, long e) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a,
                   x1 __asm__("x1") = b, x2 __asm__("x2") = c,
                   x3 __asm__("x3") = d, x4 __asm__("x4") = e,
                   x5 __asm__("x5") = 0;
  __asm__ volatile("svc 0"
                   : "+r"(x0)
                   : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                   : "memory");
  return x0;
}
#define ENTRY
#else
enum { SysRead = 0, SysWrite = 1, SysExit = 60, SysMmap = 9 };

static long callSystem(long number, long a, long b, long c, long d, long e) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e,
                    r9 __asm__("r9") = 0;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}
#define ENTRY __attribute__((force_align_arg_pointer))
#endif

static void transfer(long number, long file, long address, long size) {
  while (size > 0) {
    long done = callSystem(number, file, address, size, 0, 0);
    if (done <= 0)
      callSystem(SysExit, 1, 0, 0, 0, 0);
    address += done;
    size -= done;
  }
}

ENTRY void _start(void) {
  const long anyAccess = 7, fixedPrivateAnonymous = 0x32;
  for (;;) {
    long command[3];
    transfer(SysRead, 0, (long)command, sizeof command);
    long first = command[1], second = command[2];
    if (command[0] == Map)
      callSystem(SysMmap, first, second, anyAccess, fixedPrivateAnonymous, -1);
    else if (command[0] == Read)
      transfer(SysRead, 0, first, second);
    else if (command[0] == Call)
      ((void (*)(long))first)(second);
    else if (command[0] == Write)
      transfer(SysWrite, 1, first, second);
    else
      callSystem(SysExit, 0, 0, 0, 0, 0);
  }
}
