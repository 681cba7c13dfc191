// A torch accelerator, registered with c10 as a vendor's is. Its work runs on threads, in stream order. It logs the waits for events.
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/stable/accelerator.h>

#include <thread>

using AllocatorBase = c10::DeviceAllocator;
#include "tensors.hpp"

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define HAS_GRAPHS
#endif

namespace {
using Clock = std::chrono::steady_clock;
using Mark = std::shared_future<Clock::time_point>;

int most_streams;  // 0, 1 or many
thread_local c10::DeviceIndex device = 0;
thread_local c10::StreamId streams[2] = {};
std::string history;
auto& last = *new std::unordered_map<c10::Stream, Mark>;

void enqueue(c10::Stream stream, Task task) {
  std::lock_guard lock(mutex);
  std::packaged_task<Clock::time_point()> next([before = last[stream], task]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    [&]() noexcept { std::exchange(task, {})(); }();
    return Clock::now();
  });
  last[stream] = next.get_future();
  std::thread(std::move(next)).detach();
}

Mark mark(c10::Stream stream, bool is_timed = false) {
  std::lock_guard lock(mutex);
  if (is_timed || !last[stream].valid()) enqueue(stream, [] {});
  return last[stream];
}

bool is_reached(const Mark& mark) { return mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

struct Event {
  Mark mark;
  c10::StreamId stream;
};

struct Impl : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device on, c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, on, id); }
  static Event& at(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return kind; }
  c10::DeviceIndex deviceCount() const noexcept override { return most_streams > 1 ? 2 : 1; }
  c10::Device getDevice() const override { return {kind, device}; }
  void setDevice(c10::Device to) const override { device = to.index(); }
  void uncheckedSetDevice(c10::Device to) const noexcept override { device = to.index(); }
  c10::Device exchangeDevice(c10::Device to) const override { return {kind, std::exchange(device, indexed(to).index())}; }
  c10::Stream getStream(c10::Device on) const override { return stream(indexed(on), streams[indexed(on).index()]); }
  c10::Stream getNewStream(c10::Device on, int priority) const override {
    static std::atomic<c10::StreamId> made = 0;
    return most_streams ? stream(indexed(on), most_streams > 1 ? ++made : 0) : DeviceGuardImplInterface::getNewStream(on);
  }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(streams[to.device_index()], to.id()));
  }
  void* getStreamNativeHandle(c10::Stream of) const override {
    return most_streams > 1 ? reinterpret_cast<void*>(of.id()) : DeviceGuardImplInterface::getStreamNativeHandle(of);
  }
  bool queryStream(const c10::Stream& of) const override {
    return most_streams > 1 ? is_reached(mark(of)) : DeviceGuardImplInterface::queryStream(of);
  }
  void synchronizeStream(const c10::Stream& of) const override {
    most_streams > 1 ? mark(of).wait() : DeviceGuardImplInterface::synchronizeStream(of);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    for (auto& [stream, mark] : (std::lock_guard(mutex), std::unordered_map(last))) {
      if (stream.device_index() == index && mark.valid()) mark.wait();
    }
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag flag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event{mark(on, flag == c10::EventFlag::BACKEND_DEFAULT), on.id()}));
  }
  void block(void* event, const c10::Stream& on) const override {
    std::lock_guard lock(mutex);
    history += c10::str(on.id(), " waits for ", at(event).stream, ";");
    enqueue(on, [mark = at(event).mark] { mark.wait(); });
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return is_reached(at(event).mark); }
  void synchronizeEvent(void* event) const override { at(event).mark.wait(); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(at(end).mark.get() - at(start).mark.get()).count();
  }
#ifdef HAS_GRAPHS
  bool isStreamCapturing(const c10::Stream& of) const override { return is_captured(of); }
#endif
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};

#ifdef HAS_GRAPHS
struct GraphImpl : at::GraphImplInterface, Graph {
  void capture_begin(c10::MempoolId_t, at::GraphCaptureMode) override { begin(); }
  void capture_end() override { end(); }
  void replay() override { run(); }
  c10::MempoolId_t pool() const override { return {1, 0}; }
  void instantiate() override {}
  void reset() override { tasks.clear(); }
  void enable_debug_mode() override {}
  void debug_dump(const std::string&) override {}
};
#endif

void install(c10::DeviceType type, int most) {
  most_streams = most;
  give_tensors(type);
  c10::impl::registerDeviceGuard(kind, new Impl);
}
}  // namespace

extern "C" void install_private_use(const char* name, int most) {
  install(c10::kPrivateUse1, most);
  at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
#ifdef HAS_GRAPHS
  if (most > 1) at::GraphImplRegistry()->Register(name, [](at::GraphImplArgs) { return std::make_unique<GraphImpl>(); });
#endif
}

// With what torch's MPSGuardImpl has: one stream, which can be neither queried nor synchronized by itself.
extern "C" void install_mps() {
  install(c10::kMPS, 1);
  // torch has asked for these hooks already, and keeps the ones that say no.
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks<at::MPSHooksInterface>;
}

extern "C" const char* waits() { return history.c_str(); }

extern "C" void as_torch_sees_it(int64_t* seen) {
  seen[0] = torch::stable::accelerator::getCurrentDeviceIndex();
  seen[1] = torch::stable::accelerator::getCurrentStream(seen[0]).id();
}
