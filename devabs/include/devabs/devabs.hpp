// Guards, streams and events of any devabs backend, over the C ABI. Header-only C++17.
#pragma once

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <utility>

#include "abi.h"

// Hidden, so that extensions built from different releases of this header never share its code.
#pragma GCC visibility push(hidden)
namespace devabs {

class Error : public std::runtime_error {
 public:
  Error(DevabsStatus status, const char* message) : std::runtime_error(message), status_(status) {}
  DevabsStatus status() const noexcept { return status_; }

 private:
  DevabsStatus status_;
};

// A backend by name, or by default this thread's current one.
class Backend {
 public:
  Backend(const char* name = nullptr) {
    const char* message = "";
    if (DevabsStatus status = devabs_find_backend(name, &table_, &message)) throw Error(status, message);
  }
  Backend(const DevabsBackend* table) noexcept : table_(table) {}

  const DevabsBackend* table() const noexcept { return table_; }

  template <class Function, class... Args>
  void call(Function DevabsBackend::*function, Args... args) const {
    if (DevabsStatus status = (table_->*function)(table_, args...)) throw Error(status, table_->last_error(table_));
  }

  // For destructors, which cannot throw.
  template <class Function, class... Args>
  void call_or_print(Function DevabsBackend::*function, Args... args) const noexcept {
    if ((table_->*function)(table_, args...)) std::fprintf(stderr, "devabs: %s\n", table_->last_error(table_));
  }

  template <class Result, class Function, class... Args>
  Result get(Function DevabsBackend::*function, Args... args) const {
    Result result{};
    call(function, args..., &result);
    return result;
  }

 private:
  const DevabsBackend* table_ = nullptr;
};

// Makes a device current until the end of the scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t index, Backend backend = {})
      : backend_(backend), guard_(backend.get<DevabsGuard*>(&DevabsBackend::guard_create, index)) {}
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() { backend_.call_or_print(&DevabsBackend::guard_delete, guard_); }

  void set_index(int32_t index) { backend_.call(&DevabsBackend::guard_set_index, guard_, index); }

 private:
  Backend backend_;
  DevabsGuard* guard_;
};

class Stream {
 public:
  // Takes the handle over.
  Stream(Backend backend, DevabsStream* handle)
      : backend_(backend), handle_(handle, [on = backend.table()](DevabsStream* own) { on->stream_delete(on, own); }) {}

  int64_t id() const { return backend_.get<int64_t>(&DevabsBackend::stream_id, handle()); }
  int32_t device_index() const { return backend_.get<int32_t>(&DevabsBackend::stream_device, handle()); }
  void* native_handle() const { return backend_.get<void*>(&DevabsBackend::stream_native_handle, handle()); }
  Backend backend() const noexcept { return backend_; }
  DevabsStream* handle() const noexcept { return handle_.get(); }

 private:
  Backend backend_;
  std::shared_ptr<DevabsStream> handle_;
};

inline int32_t getCurrentDeviceIndex(Backend backend = {}) {
  return backend.get<int32_t>(&DevabsBackend::current_device);
}

inline Stream getCurrentStream(int32_t index, Backend backend = {}) {
  return {backend, backend.get<DevabsStream*>(&DevabsBackend::current_stream, index)};
}

// The stream whose stream_id in Python is `id`.
inline Stream getStreamFromId(int32_t index, int64_t id, Backend backend = {}) {
  return {backend, backend.get<DevabsStream*>(&DevabsBackend::stream_from_id, index, id)};
}

// Makes a stream current on its device. The current device stays as it is.
inline void setCurrentStream(const Stream& stream) {
  stream.backend().call(&DevabsBackend::set_stream, stream.handle());
}

// Makes a stream and its device current until the end of the scope.
class StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream)
      : device_(stream.device_index(), stream.backend()),
        previous_{getCurrentStream(stream.device_index(), stream.backend())} {
    setCurrentStream(stream);
  }

 private:
  struct Restore {
    Stream stream;
    ~Restore() { stream.backend().call_or_print(&DevabsBackend::set_stream, stream.handle()); }
  };

  DeviceGuard device_;
  Restore previous_;
};

// Its first record settles its backend and its device.
class Event {
 public:
  void record(const Stream& stream) {
    if (!handle_) {
      auto* made = stream.backend().get<DevabsEvent*>(&DevabsBackend::event_create, stream.device_index());
      handle_ = {made, Delete{stream.backend().table()}};
    }
    shared_with(stream).call(&DevabsBackend::event_record, handle_.get(), stream.handle());
  }

  // Holds the stream's later work until the latest record completes.
  void wait(const Stream& stream) const {
    if (handle_) shared_with(stream).call(&DevabsBackend::event_wait, handle_.get(), stream.handle());
  }

 private:
  struct Delete {
    const DevabsBackend* table;
    void operator()(DevabsEvent* event) const { table->event_delete(table, event); }
  };

  Backend shared_with(const Stream& stream) const {
    if (handle_.get_deleter().table == stream.backend().table()) return stream.backend();
    throw Error(DEVABS_INVALID_ARGUMENT, "This event is of another backend than the stream. Make one for each backend.");
  }

  std::unique_ptr<DevabsEvent, Delete> handle_{nullptr, Delete{nullptr}};
};

}  // namespace devabs
#pragma GCC visibility pop
