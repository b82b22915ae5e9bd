// Kernels that check the simulator's arithmetic, memory and warp instructions.

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

static __device__ int getIndex() {
  return blockIdx.x * blockDim.x + threadIdx.x;
}

extern "C" __global__ void integers(const int *x, const int *y, int64_t *out) {
  int a = x[getIndex()], b = y[getIndex()];
  unsigned ua = a, ub = b, mixed;
  asm("lop3.b32 %0, %1, %2, 0x0F0F0F0F, 0xE4;" : "=r"(mixed) : "r"(a), "r"(b));
  int64_t results[] = {a / (b | 1),
                       a % (b | 1),
                       ua / (ub | 1),
                       int64_t{a} * b,
                       __mulhi(a, b),
                       __umulhi(ua, ub),
                       a >> (b & 31),
                       ua >> (b & 31),
                       min(a, b),
                       max(ua, ub),
                       __popc(a),
                       __clz(ua >> (b & 31)),
                       int8_t(a >> 8),
                       a << 7 >> 27,
                       mixed,
                       __byte_perm(a, b, 0x7250),
                       __funnelshift_r(a, b, 12)};
  for (int row = 0; row < 17; ++row)
    out[row * gridDim.x * blockDim.x + getIndex()] = results[row];
}

extern "C" __global__ void floats(const float *x, float scale, float *out) {
  float a = x[getIndex()];
  __half2 halves = __floats2half2_rn(a, scale);
  __nv_bfloat162 brains = __floats2bfloat162_rn(a, scale);
  float results[] = {__low2float(halves),
                     __low2float(brains),
                     __high2float(brains),
                     __low2float(__hmul2(halves, __lowhigh2highlow(halves))),
                     __low2float(__hfma2(brains, brains, brains)),
                     __half2float(__float2half_rz(a)),
                     a * scale,
                     a / scale,
                     fmaxf(a, scale),
                     floorf(a),
                     float(__float2int_rn(a)),
                     float(!(a < scale)),
                     sqrtf(a),
                     expf(a)};
  for (int row = 0; row < 14; ++row)
    out[row * gridDim.x * blockDim.x + getIndex()] = results[row];
}

__constant__ short kSquares[4] = {0, 1, 4, -9};

extern "C" __global__ void spaces(const int *x, int *out) {
  extern __shared__ int shared[];
  int local[16];
  for (int i = 0; i < 16; ++i)
    local[i] = x[i] + kSquares[x[i] & 3];
  shared[threadIdx.x] = local[x[threadIdx.x] & 15];
  __syncwarp();
  const int *either = threadIdx.x % 2 ? shared : x;
  out[threadIdx.x] = either[31 - threadIdx.x];
}

extern "C" __global__ void lanes(const int *x, int *out) {
  int a = x[threadIdx.x];
  int results[] = {
      __shfl_up_sync(~0U, a, 3, 8),   __shfl_down_sync(~0U, a, 3, 8),
      __shfl_xor_sync(~0U, a, 5),     __shfl_sync(~0U, a, 2, 16),
      int(__ballot_sync(~0U, a % 2)), __any_sync(~0U, a > 30)};
  for (int row = 0; row < 6; ++row)
    out[row * 32 + threadIdx.x] = results[row];
}

extern "C" __global__ void histogram(const unsigned char *x, int count,
                                     int *out) {
  __shared__ int bins[16];
  int thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (thread < 16)
    bins[thread] = 0;
  __syncthreads();
  for (int i = blockIdx.y * 64 + thread; i < count; i += gridDim.y * 64)
    atomicAdd(&bins[x[i] % 16], 1);
  __syncthreads();
  if (thread < 16)
    atomicAdd(&out[thread], bins[thread]);
}

extern "C" __global__ void transpose(const float *x, int pitch, float *out) {
  __shared__ float tile[32 * 33];
  tile[threadIdx.y * pitch + threadIdx.x] = x[threadIdx.y * 32 + threadIdx.x];
  __syncthreads();
  out[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x * pitch + threadIdx.y];
}

extern "C" __global__ void copy(const char *x, int offset, int4 *out) {
  out[threadIdx.x] = reinterpret_cast<const int4 *>(x + offset)[threadIdx.x];
}

extern "C" __global__ void diverge(int mode, int *out) {
  if (mode == 0 && threadIdx.x < 16)
    out[0] = __shfl_sync(~0U, threadIdx.x, 1);
  if (mode == 1 && threadIdx.x < 32)
    asm volatile("bar.sync 1;");
  while (mode == 2 && *static_cast<volatile int *>(out) == 0) {
  }
  __syncthreads();
}
