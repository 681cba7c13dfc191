#include <cstdint>
#include <stdexcept>

__global__ void scale_kernel(const float* in, float* out, int64_t count, float factor) {
  int64_t i = blockIdx.x * static_cast<int64_t>(blockDim.x) + threadIdx.x;
  if (i < count) out[i] = in[i] * factor;
}

void launch_scale(const float* in, float* out, int64_t count, float factor, void* stream) {
  if (!count) return;
  scale_kernel<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(in, out, count, factor);
  if (cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}
