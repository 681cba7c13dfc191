// Gives a device type tensors and graphs. Its memory is the host's, and the CPU's operators run on that in stream order.
// The including file registers streams and events with c10, and defines `enqueue` and `AllocatorBase`.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <future>
#include <list>
#include <mutex>

namespace {
using at::Tensor;
using Task = std::function<void()>;

void enqueue(c10::Stream stream, Task task);

c10::DeviceType kind;
std::recursive_mutex mutex;
auto& captures = *new std::unordered_map<c10::Stream, std::vector<Task>*>;

c10::Stream current(c10::Device device) { return c10::impl::getDeviceGuardImpl(kind)->getStream(device); }

c10::Device indexed(std::optional<c10::Device> device) {
  return device && device->has_index() ? *device : c10::impl::getDeviceGuardImpl(kind)->getDevice();
}

bool is_captured(c10::Stream stream) {
  std::lock_guard lock(mutex);
  return captures.count(stream);
}

void submit(c10::Stream stream, Task task) {
  if (std::lock_guard lock(mutex); captures.count(stream)) return captures[stream]->push_back(task);
  enqueue(stream, task);
}

struct Graph {
  std::vector<Task> tasks;

  void begin() {
    std::lock_guard lock(mutex);
    TORCH_CHECK(captures.emplace(current(indexed({})), &tasks).second, "The stream is being captured already.");
  }
  void end() {
    std::lock_guard lock(mutex);
    TORCH_CHECK(captures.erase(current(indexed({}))), "A capture ends on the stream that it began on.");
  }
  void run() {
    for (auto& task : tasks) submit(current(indexed({})), task);
  }
};

// As on a GPU, freed memory goes at once to the next tensor of the stream that it was allocated on. A graph keeps its own.
struct Block {
  void* memory;
  size_t size;
  c10::Stream stream;
  bool is_graphs;
  std::vector<c10::Stream> users;
  std::vector<std::shared_future<void>> uses;
};
auto& idle = *new std::list<Block*>;

void give_back(void* context) {
  auto* block = static_cast<Block*>(context);
  for (auto stream : block->users) {
    auto done = std::make_shared<std::promise<void>>();
    block->uses.push_back(done->get_future());
    enqueue(stream, [done] { done->set_value(); });
  }
  std::lock_guard lock(mutex);
  if (!block->is_graphs) idle.push_front(block);
}

struct Allocator : AllocatorBase {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    auto stream = current(indexed({}));
    auto is_done = [](auto& use) { return use.wait_for(std::chrono::seconds(0)) == std::future_status::ready; };
    auto found = std::find_if(idle.begin(), idle.end(), [&](Block* block) {
      return block->size == size && block->stream == stream && std::all_of(block->uses.begin(), block->uses.end(), is_done);
    });
    Block* block = found == idle.end() ? new Block{std::aligned_alloc(64, size / 64 * 64 + 64), size, stream} : *found;
    if (found != idle.end()) idle.erase(found);
    *block = {block->memory, size, stream, is_captured(stream)};
    return {block->memory, block, give_back, stream.device()};
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    std::lock_guard lock(mutex);
    if (auto* block = data.cast_context<Block>(give_back)) block->users.push_back(stream);
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  void init(c10::DeviceIndex) {}
  void* raw_alloc(size_t) { return nullptr; }
  void raw_delete(void*) {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
}& allocator = *new Allocator;

c10::DispatchKey key() { return c10::computeDispatchKey({}, c10::kStrided, c10::Device(kind)); }

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(kind != c10::kMPS || type != c10::kDouble, "MPS has no float64.");
  c10::DeviceGuard guard(indexed(device));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(key()), type);
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return empty_strided(sizes, at::detail::empty_meta(sizes, dtype.value_or(c10::kFloat), format).strides(), dtype, {}, device, {});
}

// Operators only grow tensors that hold nothing yet.
const Tensor& resize(const Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (self.sizes() == sizes) return self;
  if (c10::multiply_integers(sizes) > self.numel()) {
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(empty(sizes, self.scalar_type(), {}, self.device(), {}, {}).storage());
  }
  self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return self;
}

Tensor& set(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  impl->set_storage_offset(offset);
  return self;
}

Tensor on_host(const Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

Tensor like(const Tensor& tensor, c10::Device device) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

c10::IValue mapped(const c10::IValue& value, c10::Device to, const std::function<Tensor(const Tensor&)>& fn) {
  if (value.isDevice()) return to;
  if (value.isTensor()) {
    auto& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor.defined() ? fn(tensor) : tensor;
    auto number = on_host(tensor).clone();  // Python may own the original, and a task must not need the GIL
    number.unsafeGetTensorImpl()->set_wrapped_number(true);
    return number;
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, mapped(list.get(i), to, fn));
  return list;
}

// The host waits where an operand or a result is its own, or where the results' sizes follow from the data.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto args = torch::jit::pop(*stack, schema.arguments().size());
  std::optional<c10::Device> device;
  bool waits = false;
  torch::jit::Stack shapes, host;
  for (auto& arg : args) {
    if (arg.isDevice()) device = arg.toDevice();
    shapes.push_back(mapped(arg, c10::kMeta, [&](const Tensor& tensor) {
      tensor.is_cpu() ? void(waits = true) : void(device = tensor.device());
      return like(tensor, c10::kMeta);
    }));
  }
  auto stream = current(indexed(device));
  auto written = [&](size_t result) -> c10::IValue* {
    for (size_t i = 0; auto* alias = schema.returns()[result].alias_info(); ++i) {
      if (auto* other = schema.arguments().at(i).alias_info(); other && *other == *alias) return &args[i];
    }
    return nullptr;
  };
  auto give = [&](const torch::jit::Stack& results) {
    for (size_t i = 0; i < results.size(); ++i) {
      auto* out = written(i);
      if (out) resize(out->toTensor(), results[i].toTensor().sizes(), {});
      stack->push_back(out ? *out : mapped(results[i], c10::kCPU, [&](auto& t) { return like(t, stream.device()); }));
    }
  };
  bool is_sized = !op.hasTag(at::Tag::data_dependent_output) && !op.hasTag(at::Tag::dynamic_output_shape);
  if (is_sized) op.callBoxed(shapes), give(shapes);
  for (auto& arg : args) host.push_back(mapped(arg, c10::kCPU, on_host));
  if (waits || !is_sized) {
    TORCH_CHECK(!is_captured(stream), "The host cannot wait for a stream that is being captured.");
    std::promise<void> reached;
    enqueue(stream, [&] { reached.set_value(); });
    reached.get_future().wait();
  }
  if (!is_sized) op.callBoxed(host), give(host);
  std::vector<std::pair<size_t, Tensor>> fresh;
  auto results = torch::jit::last(*stack, schema.returns().size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!written(i) && results[i].isTensor() && results[i].toTensor().defined()) fresh.emplace_back(i, on_host(results[i].toTensor()));
  }
  Task task = [op, host, fresh, is_sized] {
    c10::InferenceMode mode;
    auto values = host;
    if (is_sized) op.callBoxed(values);
    for (auto& [i, out] : fresh) out.copy_(values[i].toTensor());
  };
  waits || !is_sized ? task() : submit(stream, task);
}

void give_tensors(c10::DeviceType type) {
  kind = type;
  c10::SetAllocator(kind, &allocator);
  auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<&fallback>(); };
  (new torch::Library(torch::Library::IMPL, "_", key(), __FILE__, __LINE__))->fallback(boxed());
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", key(), __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_.source_Storage_storage_offset", set);
  aten.impl("set_.source_Storage", at::native::set_);
  aten.impl("set_.source_Tensor", at::native::set_tensor_);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("copy_", boxed());
  aten.impl("record_stream", [](Tensor& self, c10::Stream on) {
    TORCH_CHECK_NOT_IMPLEMENTED(!std::getenv("NATIVE_DEVICE_LACKS_RECORD_STREAM"), "There is no record_stream.");
    allocator.recordStream(self.storage().data_ptr(), on);
  });
}
}  // namespace
