// Loops over a graph's weights and methods. Each needs the GIL.
#include <Python.h>

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <vector>

namespace {

// A Version of a dict tells later whether that dict has changed, in any way.
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
struct Version {
  uint64_t tag = 0;

  static bool works() { return true; }
  static Version of(PyObject* dict) { return {reinterpret_cast<PyDictObject*>(dict)->ma_version_tag}; }
  bool is_current(PyObject* dict) const { return of(dict).tag == tag; }
};
#else  // tags miss changes or are gone, and a watcher is told of each
struct Version {
  std::shared_ptr<bool> has_changed;

  // Never destroyed, since dicts are still freed while the process ends.
  static inline auto& watched = *new std::unordered_map<PyObject*, std::shared_ptr<bool>>;

  static int changed(PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
    if (auto found = watched.extract(dict)) *found.mapped() = true;
    return 0;
  }

  static int watcher() {
#ifdef Py_GIL_DISABLED
    return -1;
#else
    static int id = [] {
      int added = PyDict_AddWatcher(changed);
      PyErr_Clear();  // an interpreter has room for a few
      return added;
    }();
    return id;
#endif
  }

  static bool works() { return watcher() >= 0; }

  static Version of(PyObject* dict) {
    if (!works() || PyDict_Watch(watcher(), dict)) return {};
    auto& flag = watched[dict];
    return {flag = flag ? flag : std::make_shared<bool>(false)};
  }

  bool is_current(PyObject*) const { return has_changed && !*has_changed; }
};
#endif

bool is_trusted = false;  // whether a probe has seen Versions notice each kind of change

// A dict on the way to the weights, as it was when they were last found.
struct Seen {
  PyObject *owner, *dict;  // the owner is null unless the dict holds its attributes
  Version version;
};

// It holds no references. While the dicts are unchanged, taken in order, each keeps the later ones and the weights alive.
struct Memory {
  std::vector<Seen> dicts;
  std::vector<PyObject*> values;
  bool is_whole = false;
};

PyObject* attributes_of(PyObject* owner) {
  PyObject** place = _PyObject_GetDictPtr(owner);
  return place ? *place : nullptr;
}

bool is_unchanged(const Memory& memory, PyObject* given, Py_ssize_t roots) {
  if (!is_trusted || !memory.is_whole) return false;
  for (Py_ssize_t i = 0; i < roots; i++) {
    if (memory.values[i] != PyTuple_GET_ITEM(given, i)) return false;
  }
  for (const Seen& seen : memory.dicts) {
    if ((seen.owner && attributes_of(seen.owner) != seen.dict) || !seen.version.is_current(seen.dict)) return false;
  }
  return true;
}

// Notes the given values and then each step's. It stops at a step that leads through no plain dict, and runs no Python.
void walk(Memory& memory, PyObject* given, PyObject* keys, const int* parents) {
  auto& [dicts, values, is_whole] = memory;
  values.assign(PySequence_Fast_ITEMS(given), PySequence_Fast_ITEMS(given) + PyTuple_GET_SIZE(given));
  dicts.clear();
  is_whole = false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); i++) {
    PyObject *owner = parents[i] < 0 ? values[~parents[i]] : nullptr, *key = PyTuple_GET_ITEM(keys, i);
    PyObject* dict = owner ? attributes_of(owner) : values[parents[i]];
    if (!dict || !(PyDict_CheckExact(dict) || PyODict_CheckExact(dict))) return;
    PyObject* value = PyDict_GetItemWithError(dict, key);
    if (!value || (owner && _PyType_Lookup(Py_TYPE(owner), key))) return;
    values.push_back(value);
    if (dicts.empty() || dicts.back().dict != dict || owner) dicts.push_back({owner, dict, Version::of(dict)});
  }
  is_whole = true;
}

// A dict, or an object and the dict of its attributes. No two classes, or states of one, have the same version.
struct Object {
  PyObject *object, *dict;
  Version items;
  PyTypeObject* type;
  unsigned version;  // zero if its class has none

  static PyObject* dict_of(PyObject* value) { return PyDict_Check(value) ? value : attributes_of(value); }

  static Object of(PyObject* value) {
    PyObject* dict = dict_of(value);
    return {value, dict, dict ? Version::of(dict) : Version{}, Py_TYPE(value), Py_TYPE(value)->tp_version_tag};
  }

  bool is_current() const {
    if (version ? Py_TYPE(object)->tp_version_tag != version : Py_TYPE(object) != type) return false;
    return dict_of(object) == dict && (!dict || items.is_current(dict));
  }
};

// From Python 3.13, a class gets no more versions once it or a base has changed a thousand times, as nn.Module has after
// some hundred compiles. The dicts of its bases are then watched.
struct Class {
  static constexpr bool is_needed = PY_VERSION_HEX >= 0x030D0000;

  struct Base {
    PyObject *type, *dict;  // a built-in type has none here, and cannot change
    Version members;
  };
  PyTypeObject* type;
  std::vector<Base> bases;

  static Class of(PyTypeObject* type) {
    Class found{type, {}};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(type->tp_mro); i++) {
      PyObject *base = PyTuple_GET_ITEM(type->tp_mro, i), *dict = reinterpret_cast<PyTypeObject*>(base)->tp_dict;
      found.bases.push_back({base, dict, dict ? Version::of(dict) : Version{}});
    }
    return found;
  }

  bool is_current() const {
    Py_ssize_t i = 0;
    if (PyTuple_GET_SIZE(type->tp_mro) != static_cast<Py_ssize_t>(bases.size())) return false;
    for (const Base& base : bases) {
      if (PyTuple_GET_ITEM(type->tp_mro, i++) != base.type) return false;
      if (base.dict && !base.members.is_current(base.dict)) return false;
    }
    return true;
  }
};

struct Layout {
  PyObject* tensor;
  bool requires_grad;
  uint64_t words[15];  // of its TensorImpl
};

// It holds no references either. Each object comes after those that keep it alive, and the tensors are among them.
struct Snapshot {
  int pointer, start;  // where a tensor's object points to its TensorImpl, and where the words start in that
  PyObject* getter;    // of requires_grad, or null if that plays no part
  std::vector<Object> objects;
  std::vector<Layout> tensors;
  std::vector<Class> classes;  // those of the objects that have no version

  const char* words(PyObject* tensor) const {
    return *reinterpret_cast<const char**>(reinterpret_cast<char*>(tensor) + pointer) + start;
  }

  // Runs no Python, since Dynamo switches __torch_function__ off for its guards.
  bool requires_grad(PyObject* tensor) const {
    PyObject* answer = Py_TYPE(getter)->tp_descr_get(getter, tensor, nullptr);
    Py_XDECREF(answer);
    return answer == Py_True;
  }

  bool holds(PyObject* first) const {
    auto is_same = [](const Object& then) { return then.is_current(); };
    return objects[0].object == first && std::all_of(objects.begin(), objects.end(), is_same);
  }

  bool is_current(PyObject* first) const {
    if (!holds(first)) return false;
    for (const Class& then : classes) {
      if (!then.is_current()) return false;
    }
    for (const Layout& then : tensors) {
      if (memcmp(then.words, words(then.tensor), sizeof then.words)) return false;
      if (getter && then.requires_grad != requires_grad(then.tensor)) return false;
    }
    return true;
  }
};

template <class T>
void destroy(PyObject* capsule) {
  delete static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Returns a snapshot of the values, or None where that would not show each change. If it is `lean`, the order of a
// dict's items plays no part, and neither does anything of a tensor but its layout.
PyObject* noted(const std::vector<PyObject*>& values, PyObject* plan, bool lean) {
  static PyObject* name = PyUnicode_InternFromString("__init__");
  auto fields = reinterpret_cast<const int*>(PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, 2)));
  auto tensor_type = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(plan, 3));
  auto snapshot = new Snapshot{fields[0], fields[1], lean ? nullptr : PyTuple_GET_ITEM(plan, 4), {}, {}, {}};
  bool is_whole = is_trusted;
  for (PyObject* value : values) {
    if (!PyDict_Check(value) && !PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE)) continue;  // it cannot change
    if (PyObject_TypeCheck(value, tensor_type)) {
      Layout& layout = snapshot->tensors.emplace_back(Layout{value, !lean && snapshot->requires_grad(value), {}});
      memcpy(layout.words, snapshot->words(value), sizeof layout.words);
      if (lean) continue;
    }
    _PyType_Lookup(Py_TYPE(value), name);  // gives the class a version, which is zero until then
    snapshot->objects.push_back(Object::of(value));
    bool has_no_order = PyDict_CheckExact(value) || (PyODict_CheckExact(value) && !PyDict_GET_SIZE(value));
    is_whole &= lean || PyDict_Check(value) == has_no_order;
    if (!snapshot->objects.back().version) {
      is_whole &= Class::is_needed;
      auto is_its = [value](const Class& known) { return known.type == Py_TYPE(value); };
      auto& classes = snapshot->classes;
      if (std::none_of(classes.begin(), classes.end(), is_its)) classes.push_back(Class::of(Py_TYPE(value)));
    }
  }
  PyErr_Clear();
  if (is_whole) return PyCapsule_New(snapshot, nullptr, destroy<Snapshot>);
  delete snapshot;
  return Py_NewRef(Py_None);
}

}  // namespace

// Calls each of a list of functions, which change an object's attributes. Unless each is noticed, nothing is remembered.
extern "C" PyObject* devabs_probe(PyObject* object, PyObject* changes) {
  bool notices = Version::works();
  for (Py_ssize_t i = 0; notices && i < PyList_GET_SIZE(changes); i++) {
    PyObject* dict = attributes_of(object);
    Version before = Version::of(dict);
    PyObject* result = PyObject_CallNoArgs(PyList_GET_ITEM(changes, i));
    if (!result) return nullptr;
    Py_DECREF(result);
    notices = attributes_of(object) != dict || !before.is_current(dict);
  }
  return PyBool_FromLong(is_trusted = notices);
}

extern "C" PyObject* devabs_new_memory() { return PyCapsule_New(new Memory, nullptr, destroy<Memory>); }

// Follows paths such as module._modules["a"]._parameters["weight"], several times faster than bytecode does.
// Appends to a copy of `given` one value for each step, and returns the values at `picks`, or None where a path does not
// lead through plain attributes and dicts to one of `types`. A step takes keys[i] from the value at parents[i], as an
// item if that is positive and as an attribute of the value at its complement if not. Paths start at the first `roots`.
extern "C" PyObject* devabs_follow(PyObject* given, PyObject* plan) {
  PyObject *keys = PyTuple_GET_ITEM(plan, 0), *picked = PyTuple_GET_ITEM(plan, 2), *types = PyTuple_GET_ITEM(plan, 3);
  auto parents = reinterpret_cast<const int*>(PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, 1)));
  auto picks = reinterpret_cast<const int*>(PyBytes_AS_STRING(picked));
  Memory& memory = *static_cast<Memory*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(plan, 5), nullptr));
  Py_ssize_t first = PyTuple_GET_SIZE(given), count = PyBytes_GET_SIZE(picked) / sizeof(int);

  PyObject* result = PyList_New(count);
  if (!result) return nullptr;
  int collects = PyGC_Disable();  // making an object's dict could start a collection, and so run Python
  if (!is_unchanged(memory, given, PyLong_AsSsize_t(PyTuple_GET_ITEM(plan, 4)))) walk(memory, given, keys, parents);
  bool is_plain = static_cast<Py_ssize_t>(memory.values.size()) == first + PyTuple_GET_SIZE(keys);
  for (Py_ssize_t i = 0; is_plain && i < count; i++) {
    PyObject* value = picks[i] < first ? PyTuple_GET_ITEM(given, picks[i]) : memory.values[picks[i]];
    auto type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    is_plain = picks[i] < first || type == PyTuple_GET_ITEM(types, 0) || type == PyTuple_GET_ITEM(types, 1);
    PyList_SET_ITEM(result, i, Py_NewRef(value));
  }
  if (collects) PyGC_Enable();
  if (is_plain) return result;
  PyErr_Clear();  // the caller then follows the paths in Python, which raises what is to be raised
  Py_DECREF(result);
  return Py_NewRef(Py_None);
}

// Follows a plan's steps from a module, and notes what it finds.
extern "C" PyObject* devabs_snapshot(PyObject* module, PyObject* plan) {
  PyObject *given = PyTuple_Pack(1, module), *keys = PyTuple_GET_ITEM(plan, 0);
  if (!given) return nullptr;
  Memory memory;
  int collects = PyGC_Disable();
  walk(memory, given, keys, reinterpret_cast<const int*>(PyBytes_AS_STRING(PyTuple_GET_ITEM(plan, 1))));
  PyErr_Clear();
  PyObject* taken = memory.is_whole ? noted(memory.values, plan, false) : Py_NewRef(Py_None);
  if (collects) PyGC_Enable();
  Py_DECREF(given);
  return taken;
}

// Takes a lean snapshot of the dicts and tensors in a list.
extern "C" PyObject* devabs_snapshot_of(PyObject* objects, PyObject* plan) {
  int collects = PyGC_Disable();
  PyObject** items = PySequence_Fast_ITEMS(objects);
  PyObject* taken = noted({items, items + PyList_GET_SIZE(objects)}, plan, true);
  if (collects) PyGC_Enable();
  return taken;
}

extern "C" PyObject* devabs_is_as(PyObject* taken, PyObject* first) {
  return PyBool_FromLong(static_cast<const Snapshot*>(PyCapsule_GetPointer(taken, nullptr))->is_current(first));
}

// Returns a list of a snapshot's last tensors, whatever their layouts, or None if the objects have changed.
extern "C" PyObject* devabs_last_tensors(PyObject* taken, PyObject* first, Py_ssize_t count) {
  auto& snapshot = *static_cast<const Snapshot*>(PyCapsule_GetPointer(taken, nullptr));
  PyObject* result = PyList_New(count);  // first, since it may start a collection
  if (result && !snapshot.holds(first)) Py_SETREF(result, Py_NewRef(Py_None));
  for (Py_ssize_t i = 0; result && result != Py_None && i < count; i++) {
    PyList_SET_ITEM(result, i, Py_NewRef(snapshot.tensors.end()[i - count].tensor));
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

// Returns a function that says whether each address holds its word. `plan` starts with bytes of such pairs, and the
// rest of it keeps the addresses valid.
extern "C" PyObject* devabs_comparing(PyObject* plan) {
  static PyMethodDef compare = {
      "compare",
      [](PyObject* held, PyObject*) {
        PyObject* pairs = PyTuple_GET_ITEM(held, 0);
        auto pair = reinterpret_cast<const uint64_t*>(PyBytes_AS_STRING(pairs));
        uint64_t changed = 0;
        for (auto end = pair + PyBytes_GET_SIZE(pairs) / sizeof *pair; pair < end; pair += 2) {
          changed |= *reinterpret_cast<const uint64_t*>(pair[0]) ^ pair[1];
        }
        return PyBool_FromLong(!changed);
      },
      METH_NOARGS};
  return PyCFunction_New(&compare, plan);
}

// Returns a function that ignores its argument, and says whether classes still have their methods. `methods` is a list
// of tuples: a weak reference to a class, a name, and a weak reference to the code of the function of that name.
extern "C" PyObject* devabs_same_methods(PyObject* methods) {
  static PyMethodDef compare = {
      "same_methods",
      [](PyObject* held, PyObject*) {
        auto target = [](PyObject* reference) { return reinterpret_cast<PyWeakReference*>(reference)->wr_object; };
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(held); i++) {
          PyObject** method = PySequence_Fast_ITEMS(PyList_GET_ITEM(held, i));
          PyObject* cls = target(method[0]);
          PyObject* found = cls == Py_None ? nullptr : _PyType_Lookup(reinterpret_cast<PyTypeObject*>(cls), method[1]);
          if (!found || !PyFunction_Check(found) || PyFunction_GET_CODE(found) != target(method[2])) Py_RETURN_FALSE;
        }
        Py_RETURN_TRUE;
      },
      METH_O};
  return PyCFunction_New(&compare, methods);
}
