// Loops over a graph's weights. Each needs the GIL.
#include <Python.h>

// Follows paths such as module._modules["a"]._parameters["weight"], several times faster than bytecode does.
// Appends to a copy of `given` one value for each step, and returns the values at `picks`, or None where a path does not
// lead through plain attributes and dicts to one of `types`. A step takes keys[i] from the value at parents[i], as an
// item if that is positive and as an attribute of the value at its complement if not.
extern "C" PyObject* devabs_follow(PyObject* given, PyObject* plan) {
  PyObject *keys = PyTuple_GET_ITEM(plan, 0), *types = PyTuple_GET_ITEM(plan, 3);
  PyObject* picked = PyTuple_GET_ITEM(plan, 2);
  auto parents = reinterpret_cast<const int*>(PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, 1)));
  auto picks = reinterpret_cast<const int*>(PyBytes_AS_STRING(picked));
  Py_ssize_t first = PyTuple_GET_SIZE(given), steps = PyTuple_GET_SIZE(keys);
  Py_ssize_t count = PyBytes_GET_SIZE(picked) / sizeof(int), made = first;

  PyObject** values = PyMem_New(PyObject*, first + steps);
  if (!values) return PyErr_NoMemory();
  for (Py_ssize_t i = 0; i < first; i++) values[i] = PyTuple_GET_ITEM(given, i);
  for (Py_ssize_t i = 0; i < steps; i++) {
    PyObject *key = PyTuple_GET_ITEM(keys, i), *value = nullptr;
    if (parents[i] < 0) {
      value = PyObject_GenericGetAttr(values[~parents[i]], key);
    } else if (PyObject* dict = values[parents[i]]; PyDict_CheckExact(dict) || PyODict_CheckExact(dict)) {
      value = Py_XNewRef(PyDict_GetItemWithError(dict, key));
    }
    if (!value) break;
    values[made++] = value;
  }

  PyObject* result = made == first + steps ? PyList_New(count) : nullptr;
  for (Py_ssize_t i = 0; result && i < count; i++) {
    PyObject *value = values[picks[i]], *type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (picks[i] < first || type == PyTuple_GET_ITEM(types, 0) || type == PyTuple_GET_ITEM(types, 1)) {
      PyList_SET_ITEM(result, i, Py_NewRef(value));
    } else {
      Py_CLEAR(result);
    }
  }
  if (!result) PyErr_Clear();  // the caller then follows the paths in Python, which raises what is to be raised
  for (Py_ssize_t i = first; i < made; i++) Py_DECREF(values[i]);
  PyMem_Free(values);
  return result ? result : Py_NewRef(Py_None);
}

// Returns `length` bytes from `start` on in each tensor's TensorImpl, to which its object points at `pointer`.
extern "C" PyObject* devabs_peek(PyObject* tensors, int pointer, int start, int length) {
  PyObject* result = PyBytes_FromStringAndSize(nullptr, PyList_GET_SIZE(tensors) * length);
  for (Py_ssize_t i = 0; result && i < PyList_GET_SIZE(tensors); i++) {
    auto impl = *reinterpret_cast<const char**>(reinterpret_cast<char*>(PyList_GET_ITEM(tensors, i)) + pointer);
    memcpy(PyBytes_AS_STRING(result) + i * length, impl + start, length);
  }
  return result;
}

// Returns what data_ptr() gives for some items of a sequence, as 64-bit words. Where a tensor has one of the
// plain types and starts its storage, that is read from the fields whose places the plan gives, in bytes.
extern "C" PyObject* devabs_addresses(PyObject* values, PyObject* plan) {
  struct Fields {
    uint64_t impl, storage, offset, data, copy_on_write;
  };
  auto at = *reinterpret_cast<const Fields*>(PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, 0)));
  PyObject *picked = PyTuple_GET_ITEM(plan, 1), *types = PyTuple_GET_ITEM(plan, 2);
  static PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
  auto positions = reinterpret_cast<const int*>(PyBytes_AS_STRING(picked));
  auto word = [](uint64_t address) { return *reinterpret_cast<const uint64_t*>(address); };
  Py_ssize_t count = PyBytes_GET_SIZE(picked) / sizeof(int);

  PyObject* result = PyBytes_FromStringAndSize(nullptr, count * sizeof(uint64_t));
  for (Py_ssize_t i = 0; result && i < count; i++) {
    PyObject* value = PySequence_GetItem(values, positions[i]);
    PyObject* type = value ? reinterpret_cast<PyObject*>(Py_TYPE(value)) : nullptr;
    uint64_t address = 0;
    if (type == PyTuple_GET_ITEM(types, 0) || type == PyTuple_GET_ITEM(types, 1)) {
      uint64_t impl = word(reinterpret_cast<uint64_t>(value) + at.impl), storage = word(impl + at.storage);
      // The count of elements follows the offset, and the deleter the address.
      bool starts_it = storage && !word(impl + at.offset) && word(impl + at.offset + 8);
      if (starts_it && word(storage + at.data + 8) != at.copy_on_write) address = word(storage + at.data);
    }
    if (!address) {
      PyObject* asked = value ? PyObject_CallMethodNoArgs(value, data_ptr) : nullptr;
      address = asked ? PyLong_AsUnsignedLongLong(asked) : 0;
      Py_XDECREF(asked);
      if (PyErr_Occurred()) Py_CLEAR(result);
    }
    Py_XDECREF(value);
    if (result) memcpy(PyBytes_AS_STRING(result) + i * sizeof address, &address, sizeof address);
  }
  return result;
}
