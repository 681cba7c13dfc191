// What torch's own XPUGuardImpl needs, over SYCL queues on the CPU. Two devices share that one.
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/xpu/impl/XPUGuardImpl.h>

using AllocatorBase = c10::xpu::XPUCachingAllocator::XPUAllocator;
#include "tensors.hpp"

namespace {
constexpr int POOL = 32;  // torch deals out so many streams in turn
thread_local c10::DeviceIndex chosen = 0;
thread_local c10::StreamId streams[2] = {};

sycl::queue& queue_of(c10::DeviceIndex index, c10::StreamId id) {
  static auto& queues = *new std::map<std::pair<int, int>, sycl::queue>;
  static auto& context = *new sycl::context(c10::xpu::get_raw_device(0));
  std::lock_guard lock(mutex);
  sycl::property_list properties{sycl::property::queue::in_order(), sycl::property::queue::enable_profiling()};
  return queues.try_emplace({index, id}, context, c10::xpu::get_raw_device(0), properties).first->second;
}

c10::xpu::XPUStream stream_of(c10::DeviceIndex index, c10::StreamId id) {
  return c10::xpu::XPUStream(c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kXPU, index), id));
}

void enqueue(c10::Stream stream, Task task) {
  c10::xpu::XPUStream(stream).queue().submit([&](sycl::handler& handler) { handler.host_task([task] { task(); }); });
}

struct Hooks : at::XPUHooksInterface {
  void init() const override {}
  bool hasXPU() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};
}  // namespace

namespace c10::xpu {
DeviceIndex device_count() { return 2; }
DeviceIndex current_device() { return chosen; }
void set_device(DeviceIndex index) { chosen = index; }
DeviceIndex exchange_device(DeviceIndex index) { return std::exchange(chosen, index < 0 ? chosen : index); }
sycl::device& get_raw_device(DeviceIndex) {
  static auto& cpu = *new sycl::device(sycl::cpu_selector_v);
  return cpu;
}

sycl::queue& XPUStream::queue() const { return queue_of(device_index(), id()); }
XPUStream getStreamFromPool(const int, DeviceIndex index) {
  static std::atomic<int> dealt = 0;
  return stream_of(index < 0 ? chosen : index, 1 + dealt++ % POOL);
}
XPUStream getStreamFromPool(const bool, DeviceIndex index) { return getStreamFromPool(0, index); }
XPUStream getCurrentXPUStream(DeviceIndex index) {
  return stream_of(index < 0 ? chosen : index, streams[index < 0 ? chosen : index]);
}
void setCurrentXPUStream(XPUStream stream) { streams[stream.device_index()] = stream.id(); }
void syncStreamsOnDevice(DeviceIndex index) {
  for (int id = 0; id <= POOL; ++id) queue_of(index < 0 ? chosen : index, id).wait();
}
std::atomic<XPUCachingAllocator::XPUAllocator*> XPUCachingAllocator::allocator = &::allocator;
}  // namespace c10::xpu

extern "C" void install() {
  give_tensors(c10::kXPU);
  c10::impl::registerDeviceGuard(kind, new c10::xpu::impl::XPUGuardImpl);
  // torch has asked for these hooks already, and keeps the ones that say no.
  new (const_cast<at::XPUHooksInterface*>(&at::detail::getXPUHooks())) Hooks;
}

extern "C" Graph* graph_begin() {
  auto* graph = new Graph;
  return graph->begin(), graph;
}
extern "C" void graph_end(Graph* graph) { graph->end(); }
extern "C" void graph_replay(Graph* graph) { graph->run(); }
extern "C" int is_capturing() { return is_captured(current(indexed({}))); }
