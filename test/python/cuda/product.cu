// out = a @ b.T on tensor cores, for a of 16 x K and b of 32 x K in float16.
// Bits of `faults` leave out parts that the simulator must miss.

#include <cuda_fp16.h>

enum Fault {
  NoWait = 1,
  NoFirstBarrier = 2,
  NoSecondBarrier = 4,
  NoSwizzle = 8,
  HalfSwizzle = 16
};
constexpr int kRows = 16 + 32, kChunks = 8, kStages = 2, kThreads = 128;

extern "C" __global__ void product(const __half *a, const __half *b, int depth,
                                   int faults, float *out) {
  __shared__ int4 tiles[kStages][kRows][kChunks];
  auto locate = [&](int step, int row, int chunk, bool isSwizzled) {
    return unsigned(__cvta_generic_to_shared(
        &tiles[step % kStages][row][isSwizzled ? chunk ^ row % 8 : chunk]));
  };
  auto fetch = [&](int step) {
    for (int i = threadIdx.x; i < kRows * kChunks; i += kThreads) {
      int row = i / kChunks, chunk = i % kChunks,
          column = (step * kChunks + chunk) * 8;
      const __half *source =
          (row < 16 ? a + row * depth : b + (row - 16) * depth) + column;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       locate(step, row, chunk, !(faults & NoSwizzle))),
                   "l"(source), "r"(column < depth ? 16 : 0));
    }
    asm volatile("cp.async.commit_group;");
  };

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  bool isSwizzled = !(faults & (NoSwizzle | HalfSwizzle));
  float sums[4] = {};
  fetch(0);
  for (int step = 0; step * kChunks * 8 < depth; ++step) {
    fetch(step + 1);
    if (!(faults & NoWait))
      asm volatile("cp.async.wait_group 1;");
    if (!(faults & NoFirstBarrier))
      __syncthreads();
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      unsigned x[4], w[2];
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
          : "r"(locate(step, lane % 16, chunk + lane / 16, isSwizzled)));
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(w[0]), "=r"(w[1])
                   : "r"(locate(step, 16 + warp * 8 + lane % 8,
                                chunk + lane / 8 % 2, isSwizzled)));
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(w[0]), "r"(w[1]));
    }
    if (!(faults & NoSecondBarrier))
      __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    out[(lane / 4 + i / 2 * 8) * 32 + warp * 8 + lane % 4 * 2 + i % 2] =
        sums[i];
}
