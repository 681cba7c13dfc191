// Calls the getters of torch's process-wide settings. settings.py defines GETTERS as a list of those calls.
#include <ATen/Context.h>
#include <Python.h>

#include <optional>
#include <tuple>

namespace {

// Returns a number that changes whenever one of the settings has. The GIL orders the calls.
PyObject* generation(PyObject*, PyObject*) {
  static long count = 0;
  try {
    at::Context& context = at::globalContext();
    auto now = std::make_tuple(GETTERS);
    static std::optional<decltype(now)> last;
    if (last != now) {
      last = now;
      count++;
    }
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyLong_FromLong(count);
}

}  // namespace

extern "C" PyObject* devabs_settings_generation() {
  static PyMethodDef method = {"generation", generation, METH_NOARGS};
  return PyCFunction_New(&method, nullptr);
}
