// The one call that dpctl lacks.
#include <sycl/sycl.hpp>

extern "C" bool submit(sycl::queue* queue, void (*run)(int64_t), int64_t task) {
  try {
    queue->submit([&](sycl::handler& handler) { handler.host_task([=] { run(task); }); });
    return true;
  } catch (const sycl::exception&) {
    return false;
  }
}
