// Loops over a graph's weights, its methods and what its guards read. Each needs the GIL.
#include <Python.h>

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

// What a snapshot says of one dict. While its version stands, nothing is looked up.
struct Items {
  PyObject *dict, *keys;  // If keys is None, the words are all of its keys in order, each with its value.
  PyObject* words;        // These are the values' addresses. Zero is an absent one, and one stands for any.
  bool is_strict;         // If so, any change counts.
  bool is_known = false;
  Version version;

  bool hold() { return (is_known && version.is_current(dict)) || look_up(); }

  bool look_up() {
    if (is_known && is_strict) return false;
    auto word = reinterpret_cast<const uintptr_t*>(PyBytes_AS_STRING(words));
    auto is_next = [&word](PyObject* found) { return *word++ == reinterpret_cast<uintptr_t>(found) || word[-1] == 1; };
    if (keys == Py_None) {
      if (PyDict_GET_SIZE(dict) * 2 * static_cast<Py_ssize_t>(sizeof *word) != PyBytes_GET_SIZE(words)) return false;
      Py_ssize_t place = 0;
      for (PyObject *key, *value; PyDict_Next(dict, &place, &key, &value);) {
        if (!is_next(key) || !is_next(value)) return false;
      }
    } else {
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(keys); i++) {
        if (!is_next(PyDict_GetItemWithError(dict, PyTuple_GET_ITEM(keys, i)))) return false;
      }
    }
    version = Version::of(dict);
    return is_known = true;
  }
};

// It holds no reference to what it describes. Its claims are checked in order, and each shows that a later one's
// memory is still there. snapshots.py writes them.
struct Snapshot {
  enum : uintptr_t { ITEMS, ANSWER, WORDS };  // A claim starts with one of these. WORDS is added to their count.

  PyObject *plan, *first;
  const uintptr_t *start, *end;
  std::vector<Items> dicts;

  ~Snapshot() { Py_DECREF(plan); }

  bool holds(PyObject* given) {
    auto object = [](uintptr_t address) { return reinterpret_cast<PyObject*>(address); };
    Items* items = dicts.data();
    if (given != first) return false;
    for (const uintptr_t* at = start; at < end;) {
      if (uintptr_t kind = *at++; kind == ITEMS) {
        if (!items++->hold()) return false;
      } else if (kind == ANSWER) {
        PyObject *asks = object(at[0]), *of = object(at[1]);
        descrgetfunc get = Py_TYPE(asks)->tp_descr_get;
        PyObject* answer = get ? get(asks, of, nullptr) : PyObject_CallOneArg(asks, of);
        Py_XDECREF(answer);
        if (answer != object(at[2])) return false;
        at += 3;
      } else {
        uintptr_t changed = 0;
        for (auto word = reinterpret_cast<const uintptr_t*>(*at++); kind-- > WORDS;) changed |= *word++ ^ *at++;
        if (changed) return false;
      }
    }
    return true;
  }
};

template <class T>
void destroy(PyObject* capsule) {
  delete static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Returns a builtin that calls a function with `first` and its own argument, which spares a trip through ctypes.
template <PyCFunction function, int flags = METH_O>
PyObject* bound(PyObject* first) {
  static PyMethodDef method = {"devabs", function, flags};
  return PyCFunction_New(&method, first);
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
static PyObject* follow(PyObject* plan, PyObject* given) {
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

extern "C" PyObject* devabs_following(PyObject* plan) { return bound<follow>(plan); }

static PyObject* holds(PyObject* capsule, PyObject* given) {
  auto& snapshot = *static_cast<Snapshot*>(PyCapsule_GetPointer(capsule, nullptr));
  PyObject* picks = PyTuple_GET_ITEM(snapshot.plan, 3);
  Py_ssize_t count = picks == Py_None ? 0 : PyBytes_GET_SIZE(picks) / sizeof(PyObject*);
  PyObject* result = picks == Py_None ? Py_NewRef(Py_True) : PyList_New(count);  // It may start a collection.
  if (result && !snapshot.holds(given)) {
    PyErr_Clear();  // An empty cell raises, for one.
    Py_DECREF(result);
    Py_RETURN_FALSE;
  }
  for (Py_ssize_t i = 0; result && i < count; i++) {
    PyList_SET_ITEM(result, i, Py_NewRef(reinterpret_cast<PyObject**>(PyBytes_AS_STRING(picks))[i]));
  }
  return result;
}

// Returns a function that says whether the claims about its argument hold, or None if dicts may change unseen. `plan` has
// that object's address, the claims, a tuple for each dict, and any addresses of objects to return in place of True.
extern "C" PyObject* devabs_snapshot(PyObject* plan) {
  if (!is_trusted) Py_RETURN_NONE;
  auto at = [](PyObject* tuple) { return static_cast<PyObject*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(tuple, 0))); };
  PyObject *claims = PyTuple_GET_ITEM(plan, 1), *dicts = PyTuple_GET_ITEM(plan, 2);
  auto start = reinterpret_cast<const uintptr_t*>(PyBytes_AS_STRING(claims));
  auto snapshot = new Snapshot{Py_NewRef(plan), at(plan), start, start + PyBytes_GET_SIZE(claims) / sizeof *start, {}};
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(dicts); i++) {
    PyObject *each = PyTuple_GET_ITEM(dicts, i), **parts = PySequence_Fast_ITEMS(each);
    snapshot->dicts.push_back({at(each), parts[1], parts[2], parts[3] == Py_True});
  }
  PyObject* capsule = PyCapsule_New(snapshot, nullptr, destroy<Snapshot>);
  PyObject* function = capsule ? bound<holds>(capsule) : nullptr;
  Py_XDECREF(capsule);
  return function;
}

// A guard that passes if its argument's snapshot holds, and otherwise asks a function. `pair` has a dict of the
// snapshots by their objects' addresses, and that function.
static PyObject* remembered(PyObject* pair, PyObject* given) {
  PyObject* key = PyLong_FromVoidPtr(given);
  if (!key) return nullptr;
  PyObject* snapshot = Py_XNewRef(PyDict_GetItemWithError(PyTuple_GET_ITEM(pair, 0), key));
  PyObject* answer = snapshot ? PyObject_CallOneArg(snapshot, given) : Py_NewRef(Py_False);
  Py_DECREF(key);
  Py_XDECREF(snapshot);
  if (answer == Py_False) Py_SETREF(answer, PyObject_CallOneArg(PyTuple_GET_ITEM(pair, 1), given));
  return answer;
}

extern "C" PyObject* devabs_remembering(PyObject* pair) { return bound<remembered>(pair); }

// Returns the address at which an object points to the dict of its attributes, or zero.
extern "C" PyObject* devabs_place_of_attributes(PyObject* owner) { return PyLong_FromVoidPtr(_PyObject_GetDictPtr(owner)); }

// Returns what data_ptr() gives for some items of a sequence, as 64-bit words. Where a tensor has one of the
// plain types and starts its storage, that is read from the fields whose places the plan gives, in bytes.
static PyObject* addresses(PyObject* plan, PyObject* values) {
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

extern "C" PyObject* devabs_addressing(PyObject* plan) { return bound<addresses>(plan); }

// Says whether each address holds its word. `plan` starts with bytes of such pairs, and the rest of it keeps the
// addresses valid.
static PyObject* compare(PyObject* plan, PyObject*) {
  PyObject* pairs = PyTuple_GET_ITEM(plan, 0);
  auto pair = reinterpret_cast<const uint64_t*>(PyBytes_AS_STRING(pairs));
  uint64_t changed = 0;
  for (auto end = pair + PyBytes_GET_SIZE(pairs) / sizeof *pair; pair < end; pair += 2) {
    changed |= *reinterpret_cast<const uint64_t*>(pair[0]) ^ pair[1];
  }
  return PyBool_FromLong(!changed);
}

extern "C" PyObject* devabs_comparing(PyObject* plan) { return bound<compare, METH_NOARGS>(plan); }

// Ignores its argument, and says whether classes still have their methods. `methods` is a list of tuples: a weak
// reference to a class, a name, and a weak reference to the code of the function of that name.
static PyObject* same_methods(PyObject* methods, PyObject*) {
  auto target = [](PyObject* reference) { return reinterpret_cast<PyWeakReference*>(reference)->wr_object; };
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(methods); i++) {
    PyObject** method = PySequence_Fast_ITEMS(PyList_GET_ITEM(methods, i));
    PyObject* cls = target(method[0]);
    PyObject* found = cls == Py_None ? nullptr : _PyType_Lookup(reinterpret_cast<PyTypeObject*>(cls), method[1]);
    if (!found || !PyFunction_Check(found) || PyFunction_GET_CODE(found) != target(method[2])) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

extern "C" PyObject* devabs_same_methods(PyObject* methods) { return bound<same_methods>(methods); }
