/* The stable C ABI of devabs: guards, streams and events of any backend. C99, with nothing to link but libdl.
 *
 * No declaration here ever changes, and the tables only grow at their ends. Before using a member that came after
 * version 1, check DEVABS_HAS. A handle belongs to whoever was given it, and goes back to the table that gave it.
 * Tables last as long as the process. Once Python has begun to exit, only the _delete functions may be called.
 */
#ifndef DEVABS_ABI_H
#define DEVABS_ABI_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DEVABS_ABI_VERSION 1
#define DEVABS_HAS(backend, member) ((backend)->size > offsetof(DevabsBackend, member))

typedef int32_t DevabsStatus;
#define DEVABS_OK 0
#define DEVABS_NOT_LOADED 1       /* the process has no Python, or that cannot import devabs */
#define DEVABS_NO_BACKEND 2       /* the backend is unknown, or has no device */
#define DEVABS_INVALID_ARGUMENT 3 /* nothing has changed */
#define DEVABS_FAILED 4           /* the device or its backend reported an error */

typedef struct DevabsGuard DevabsGuard;
typedef struct DevabsStream DevabsStream;
typedef struct DevabsEvent DevabsEvent;
typedef struct DevabsBackend DevabsBackend;

/* One backend. Any thread may call its functions, with or without the GIL. A failed call leaves *out alone. */
struct DevabsBackend {
  uint32_t size; /* of this table, in bytes */
  uint32_t version;
  const char* name;
  uint32_t takes_gil; /* whether its functions go through Python hooks */
  int32_t context;    /* the implementation's own */

  /* Why this thread's last failed call failed, in UTF-8. The table owns the text, until this thread fails again. */
  const char* (*last_error)(const DevabsBackend* self);

  DevabsStatus (*current_device)(const DevabsBackend* self, int32_t* out);

  /* Makes a device current. Deleting the guard, on the same thread, restores the one that was current before. */
  DevabsStatus (*guard_create)(const DevabsBackend* self, int32_t index, DevabsGuard** out);
  DevabsStatus (*guard_set_index)(const DevabsBackend* self, DevabsGuard* guard, int32_t index);
  DevabsStatus (*guard_delete)(const DevabsBackend* self, DevabsGuard* guard);

  /* This thread's current stream on a device. */
  DevabsStatus (*current_stream)(const DevabsBackend* self, int32_t index, DevabsStream** out);
  /* The stream with this stream_id. Python's object for it must be alive. */
  DevabsStatus (*stream_from_id)(const DevabsBackend* self, int32_t index, int64_t id, DevabsStream** out);
  /* Makes a stream this thread's current one on its device. The current device stays as it is. */
  DevabsStatus (*set_stream)(const DevabsBackend* self, DevabsStream* stream);
  DevabsStatus (*stream_device)(const DevabsBackend* self, DevabsStream* stream, int32_t* out);
  DevabsStatus (*stream_id)(const DevabsBackend* self, DevabsStream* stream, int64_t* out);
  /* What kernels name the stream by, such as a cudaStream_t. It is not the caller's to destroy. */
  DevabsStatus (*stream_native_handle)(const DevabsBackend* self, DevabsStream* stream, void** out);
  /* Drops the handle. The stream and its work go on. */
  DevabsStatus (*stream_delete)(const DevabsBackend* self, DevabsStream* stream);

  /* An event for the streams of one device. Until it is recorded it counts as complete. */
  DevabsStatus (*event_create)(const DevabsBackend* self, int32_t index, DevabsEvent** out);
  DevabsStatus (*event_record)(const DevabsBackend* self, DevabsEvent* event, DevabsStream* stream);
  /* Holds the stream's later work until the event's latest record completes. */
  DevabsStatus (*event_wait)(const DevabsBackend* self, DevabsEvent* event, DevabsStream* stream);
  /* Waits that are already queued still hold. */
  DevabsStatus (*event_delete)(const DevabsBackend* self, DevabsEvent* event);
};

/* What devabs_find_backend reads. Python publishes it as the capsule "devabs._abi". */
typedef struct DevabsRoot {
  uint32_t size;
  uint32_t version;
  const DevabsBackend* const* known; /* those found so far, then NULL */
  const DevabsBackend* only;         /* every thread's current backend while no other is in use, else NULL */
  DevabsStatus (*find)(const char* name, const DevabsBackend** out, const char** message);
} DevabsRoot;

static inline const DevabsRoot* devabs_import_root(void) {
  int (*running)(void), (*lock)(void);
  void (*unlock)(int), (*clear)(void);
  void* (*capsule)(const char*, int);
  static const char* const names[] = {"Py_IsInitialized", "PyGILState_Ensure", "PyGILState_Release", "PyErr_Clear",
                                      "PyCapsule_Import"};
  void* const targets[] = {&running, &lock, &unlock, &clear, &capsule};
  void *process = dlopen(NULL, RTLD_LAZY), *found = NULL;
  int i, state;
  for (i = 0; i < 5; i++) {
    if (!process || !(found = dlsym(process, names[i]))) return NULL;
    memcpy(targets[i], &found, sizeof found);
  }
  if (!running()) return NULL;
  state = lock();
  if (!(found = capsule("devabs._abi", 0))) clear();
  unlock(state);
  return (const DevabsRoot*)found;
}

/* Finds a backend by name, or with NULL this thread's current one: what device=None means in Python.
 *
 * The first call for a name takes the GIL, and imports devabs if need be. So does each call with NULL, in a process
 * that uses several backends. On failure, *message holds the reason, until this thread fails again.
 */
static inline DevabsStatus devabs_find_backend(const char* name, const DevabsBackend** out, const char** message) {
  static const DevabsRoot* imported; /* with no lock, whose holder could be waiting for the GIL */
  const DevabsRoot* root = __atomic_load_n(&imported, __ATOMIC_ACQUIRE);
  const DevabsBackend *const *known, *found = NULL;
  if (!root) {
    if (!(root = devabs_import_root())) {
      *message = "devabs is not loaded. Call this from a Python process that can import devabs.";
      return DEVABS_NOT_LOADED;
    }
    __atomic_store_n(&imported, root, __ATOMIC_RELEASE);
  }
  if (!name) found = __atomic_load_n(&root->only, __ATOMIC_ACQUIRE);
  for (known = __atomic_load_n(&root->known, __ATOMIC_ACQUIRE); name && *known && !found; known++) {
    if (!strcmp((*known)->name, name)) found = *known;
  }
  if (!found) return root->find(name, out, message);
  *out = found;
  return DEVABS_OK;
}

#ifdef __cplusplus
}
#endif
#endif
