// Two custom operators that ask devabs where to run. They use only torch's stable ABI and ours, so one build serves
// every torch from 2.11 on.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <devabs/devabs.hpp>

using torch::stable::Tensor;

#ifdef WITH_CUDA
void launch_scale(const float* in, float* out, int64_t count, float factor, void* stream);
#endif

namespace {

// A CUDA tensor names its backend. A host tensor may be the CPU's or a simulator's, whichever is current.
devabs::Backend backend_of(const Tensor& x) { return x.is_cuda() ? devabs::Backend("cuda") : devabs::Backend(); }

int32_t device_of(const Tensor& x, devabs::Backend backend) {
  return x.is_cuda() ? x.get_device_index() : devabs::getCurrentDeviceIndex(backend);
}

Tensor scale(Tensor x, double factor, std::optional<int64_t> device) {
  devabs::Backend backend = backend_of(x);
  int32_t index = device.value_or(device_of(x, backend));
  devabs::DeviceGuard guard(index, backend);
  STD_TORCH_CHECK(x.scalar_type() == torch::headeronly::ScalarType::Float, "scale takes float32, on device ",
                  devabs::getCurrentDeviceIndex(backend));
  Tensor in = torch::stable::contiguous(x), out = torch::stable::empty_like(in);
  auto* from = static_cast<const float*>(in.data_ptr());
  auto* to = static_cast<float*>(out.data_ptr());
#ifdef WITH_CUDA
  if (x.is_cuda()) {
    launch_scale(from, to, in.numel(), factor, devabs::getCurrentStream(index, backend).native_handle());
    return out;
  }
#endif
  for (int64_t i = 0, count = in.numel(); i < count; i++) to[i] = from[i] * static_cast<float>(factor);
  return out;
}

// The id of the stream that it runs on, as a tensor on the host.
Tensor stream_id(Tensor x) {
  devabs::Backend backend = backend_of(x);
  Tensor out = torch::stable::empty({}, torch::headeronly::ScalarType::Long);
  *static_cast<int64_t*>(out.data_ptr()) = devabs::getCurrentStream(device_of(x, backend), backend).id();
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(devabs_example, m) {
  m.def("scale(Tensor x, float factor, int? device=None) -> Tensor");
  m.def("stream_id(Tensor x) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(devabs_example, CPU, m) {
  m.impl("scale", TORCH_BOX(&scale));
  m.impl("stream_id", TORCH_BOX(&stream_id));
}

#ifdef WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(devabs_example, CUDA, m) {
  m.impl("scale", TORCH_BOX(&scale));
  m.impl("stream_id", TORCH_BOX(&stream_id));
}
#endif
