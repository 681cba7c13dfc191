// The C ABI's table for a device that torch drives, over c10's interface to it. Nothing here takes the GIL.
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <devabs/abi.h>

#include <string>

struct DevabsGuard {
  c10::Device previous;
};
struct DevabsStream {
  c10::Stream stream;
};
struct DevabsEvent {
  c10::Event event;
  int32_t index;
};

namespace {

struct Invalid {
  std::string text;
};

thread_local std::string message = "No call has failed on this thread.";

struct Call {
  c10::DeviceType type;
  const c10::impl::DeviceGuardImplInterface* impl;
  const char* name;

  c10::Device device(int32_t index) const {
    if (int count = impl->deviceCount(); index < 0 || index >= count) {
      throw Invalid{c10::str("There is no ", name, ":", index, ". Use an index from 0 to ", count - 1, ".")};
    }
    return {type, static_cast<c10::DeviceIndex>(index)};
  }

  void current_device(int32_t* out) { *out = impl->getDevice().index(); }
  void guard_create(int32_t index, DevabsGuard** out) { *out = new DevabsGuard{impl->exchangeDevice(device(index))}; }
  void guard_set_index(DevabsGuard*, int32_t index) { impl->setDevice(device(index)); }
  void guard_delete(DevabsGuard* guard) {
    impl->uncheckedSetDevice(guard->previous);
    delete guard;
  }

  void current_stream(int32_t index, DevabsStream** out) { *out = new DevabsStream{impl->getStream(device(index))}; }
  void stream_from_id(int32_t index, int64_t id, DevabsStream** out) {
    *out = new DevabsStream{c10::Stream(c10::Stream::UNSAFE, device(index), id)};
  }
  void set_stream(DevabsStream* held) { impl->exchangeStream(held->stream); }
  void stream_device(DevabsStream* held, int32_t* out) { *out = held->stream.device_index(); }
  void stream_id(DevabsStream* held, int64_t* out) { *out = held->stream.id(); }
  void stream_native_handle(DevabsStream* held, void** out) { *out = impl->getStreamNativeHandle(held->stream); }
  void stream_delete(DevabsStream* held) { delete held; }

  void event_create(int32_t index, DevabsEvent** out) { *out = new DevabsEvent{c10::Event(type), device(index).index()}; }
  void event_record(DevabsEvent* held, DevabsStream* on) {
    if (int index = on->stream.device_index(); index != held->index) {
      throw Invalid{c10::str("This event is for device ", held->index, ", not ", index, ". Make one for each device.")};
    }
    held->event.record(on->stream);
  }
  void event_wait(DevabsEvent* held, DevabsStream* on) { held->event.block(on->stream); }
  void event_delete(DevabsEvent* held) { delete held; }
};

template <class T>
void check(T argument) {
  if constexpr (std::is_pointer_v<T>) {
    if (!argument) throw Invalid{"An argument is NULL. Pass a handle that the table gave, or the address for a result."};
  }
}

template <auto method, class... Args>
DevabsStatus with_status(const DevabsBackend* self, Args... args) {
  try {
    (check(args), ...);
    auto type = static_cast<c10::DeviceType>(self->context);
    (Call{type, c10::impl::getDeviceGuardImpl(type), self->name}.*method)(args...);
    return DEVABS_OK;
  } catch (const Invalid& invalid) {
    message = invalid.text;
    return DEVABS_INVALID_ARGUMENT;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return DEVABS_FAILED;
}

}  // namespace

// Returns null if this build of torch has no such device.
extern "C" const DevabsBackend* devabs_torch_table(const char* name, const char* device_type) {
  c10::DeviceType type = c10::Device(device_type).type();
  if (!c10::impl::hasDeviceGuardImpl(type)) return nullptr;
  return new DevabsBackend{
      sizeof(DevabsBackend),
      DEVABS_ABI_VERSION,
      strdup(name),
      false,
      static_cast<int32_t>(type),
      [](const DevabsBackend*) { return message.c_str(); },
      with_status<&Call::current_device>,
      with_status<&Call::guard_create>,
      with_status<&Call::guard_set_index>,
      with_status<&Call::guard_delete>,
      with_status<&Call::current_stream>,
      with_status<&Call::stream_from_id>,
      with_status<&Call::set_stream>,
      with_status<&Call::stream_device>,
      with_status<&Call::stream_id>,
      with_status<&Call::stream_native_handle>,
      with_status<&Call::stream_delete>,
      with_status<&Call::event_create>,
      with_status<&Call::event_record>,
      with_status<&Call::event_wait>,
      with_status<&Call::event_delete>,
  };
}
