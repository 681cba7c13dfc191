// A steady call as one native function: the launch, Dynamo's guards, its code for the frame, and the results. It follows
// what Python has worked out in earlier calls, and leaves to CompiledFunction._call whatever departs from that.
#include <Python.h>

#include <optional>

namespace {

struct Raised {};  // Python's error is set.

int checked(int status) { return status < 0 ? throw Raised{} : status; }

class Object;

// This borrows a reference. An operation that Python refuses throws.
class Borrowed {
 public:
  Borrowed(PyObject* object) : object_(object) {}

  operator PyObject*() const { return object_; }
  bool is_true() const { return object_ == Py_True || (object_ != Py_False && checked(PyObject_IsTrue(object_))); }
  bool equals(PyObject* other) const { return checked(PyObject_RichCompareBool(object_, other, Py_EQ)); }
  void set(PyObject* name, PyObject* value) const { checked(PyObject_SetAttr(object_, name, value)); }
  Object at(PyObject* name) const;
  template <class... Arguments>
  Object operator()(const Arguments&... arguments) const;
  template <class... Arguments>
  Object call(PyObject* method, const Arguments&... arguments) const;

  // These are for a list or a tuple.
  Py_ssize_t size() const { return PySequence_Fast_GET_SIZE(object_); }
  const Borrowed* begin() const { return reinterpret_cast<const Borrowed*>(PySequence_Fast_ITEMS(object_)); }
  const Borrowed* end() const { return begin() + size(); }
  template <class Fields>
  const Fields& as() const { return *reinterpret_cast<const Fields*>(begin()); }

 protected:
  PyObject* object_;
};

// This owns one.
class Object : public Borrowed {
 public:
  explicit Object(PyObject* made) : Borrowed(made ? made : throw Raised{}) {}
  Object(const Object& other) : Borrowed(Py_NewRef(other.object_)) {}
  ~Object() { Py_DECREF(object_); }
};

Object Borrowed::at(PyObject* name) const { return Object(PyObject_GetAttr(object_, name)); }

template <class... Arguments>
Object Borrowed::operator()(const Arguments&... arguments) const {
  PyObject* all[] = {nullptr, arguments...};
  return Object(PyObject_Vectorcall(object_, all + 1, sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

template <class... Arguments>
Object Borrowed::call(PyObject* method, const Arguments&... arguments) const {
  PyObject* all[] = {object_, arguments...};
  return Object(PyObject_VectorcallMethod(method, all, 1 + sizeof...(arguments), nullptr));
}

#define N(name) ([] { static PyObject* text = PyUnicode_InternFromString(#name); return text; }())

// This takes a step when its scope ends. An error that is being raised goes on, and the step's own is printed.
template <class Step>
struct Finally {
  Step step;

  ~Finally() {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    try {
      step();
    } catch (Raised) {
      PyErr_WriteUnraisable(nullptr);
    }
    PyErr_Restore(type, value, traceback);
  }
};
template <class Step>
Finally(Step) -> Finally<Step>;

auto holding(Borrowed lock) {
  lock.as<Borrowed[2]>()[0]();
  return Finally{[lock] { lock.as<Borrowed[2]>()[1](); }};
}

auto setting(PyObject* variable, PyObject* value) {
  return Finally{[variable, token = Object(PyContextVar_Set(variable, value))] { PyContextVar_Reset(variable, token); }};
}

Object value_of(PyObject* variable) {
  PyObject* value = nullptr;
  PyContextVar_Get(variable, nullptr, &value);
  return Object(value);
}

void count(Borrowed owner, PyObject* name) { owner.set(name, Object(PyLong_FromSsize_t(PyLong_AsSsize_t(owner.at(name)) + 1))); }

Object none() { return Object(Py_NewRef(Py_None)); }

// Each of these is a tuple or a list, whose items Python puts in this order.
struct Shared {  // steady.py
  Borrowed call_class, tensor_class, current_call, chosen_backend, count_function_modes, arguments_at, entries_of, settings;
};

struct Plan {  // Prediction.planned
  Borrowed keys, backend, has_layout, lock, guard, guard_lock, graph, is_readable, pool, launch, values, wait, code, entry,
      copied, places, settings, settings_key, key, has_more, sizes, written;
};

struct Direct {  // route.py
  Borrowed holds, target, original, locals_of, run;
};

// A call has this as `pending` from its launch, and True once its results have been taken.
struct Pending {
  Borrowed prediction, inputs, plan;
};

// This finds positions and keywords itself, and leaves all else to arguments_at.
Object inputs_of(const Shared& shared, Borrowed keys, Borrowed args, Borrowed kwargs) {
  Object inputs(PyList_New(0));
  for (PyObject* key : keys) {
    PyObject* found = PyUnicode_CheckExact(key) ? PyDict_GetItem(kwargs, key) : nullptr;
    if (PyLong_CheckExact(key) && PyLong_AsSsize_t(key) < args.size()) found = args.begin()[PyLong_AsSsize_t(key)];
    if (!found) return shared.arguments_at(args, kwargs, keys);
    checked(PyList_Append(inputs, found));
  }
  return inputs;
}

// This is Prediction.launch. It says whether it has launched.
bool launch(const Shared& shared, const Plan& plan, Borrowed call, Borrowed inputs) {
  if (inputs == Py_None) return false;
  for (Borrowed input : inputs) {
    if (!PyObject_TypeCheck(input, reinterpret_cast<PyTypeObject*>(+shared.tensor_class))) return false;
    if (input.at(N(is_nested)).is_true()) return false;
  }
  if (!Object(PyObject_CallObject(plan.has_layout, Object(PyList_AsTuple(inputs)))).is_true()) return false;
  for (Borrowed input : inputs) {
    if (!input.call(N(data_ptr)).is_true()) return false;
  }
  auto in_function = holding(plan.lock);
  auto in_guard = holding(plan.guard_lock);
  Object graph = plan.graph();
  if (graph == Py_None || +graph.at(N(guard)) != +plan.guard || !plan.is_readable().is_true()) return false;
  if (plan.pool.at(N(leased)).size() && !plan.pool.call(N(allows), graph).is_true()) return false;
  if (!plan.launch(plan.pool.at(N(stream)), inputs, plan.values, Py_True).is_true()) return false;
  plan.pool.set(N(speculating), call);
  plan.guard.set(N(wait_for_launch), plan.wait);
  return true;
}

// This is Route.to.
bool guards_pass(const Shared& shared, const Direct& direct, PyObject* code, Borrowed args, Borrowed kwargs) {
  Object entries = shared.entries_of(direct.original);
  for (Borrowed entry : entries) {
    if (entry.at(N(code)) != code) continue;
    Object root = entry.at(N(guard_manager)).at(N(root));
    return root.call(N(check), Object(PyObject_Call(direct.locals_of, args, kwargs))).is_true();
  }
  return false;
}

// This is Prediction.results. A graph's entry calls it with the call, itself and its arguments.
Object confirm(const Shared& shared, const Borrowed* given) {
  Borrowed call = given[0], entry = given[1], args = given[2];
  Object held = call.at(N(pending));
  if (!PyTuple_CheckExact(+held)) return none();
  auto& pending = held.as<Pending>();
  auto& plan = pending.plan.as<Plan>();
  if (entry != PyLong_AsVoidPtr(plan.entry)) return none();
  auto in_function = holding(plan.lock);
  Object graph = plan.graph();
  if (graph == Py_None || +plan.pool.at(N(speculating)) != +call) return none();
  if (!plan.places(args).equals(graph.at(N(_captured_at)))) return none();
  for (Py_ssize_t i = 0; i < plan.copied.size(); i++) {
    if (+Object(PyObject_GetItem(args, plan.copied.begin()[i])) != +pending.inputs.begin()[i]) return none();
  }
  if (!shared.settings().equals(plan.settings) || !plan.settings_key().equals(plan.key)) return none();
  if (plan.has_more.is_true() && !pending.prediction.call(N(commit), graph, args).is_true()) return none();
  call.set(N(pending), Py_True);
  plan.guard.set(N(wait_for_launch), Py_None);
  Object results = graph.call(N(finish), args, plan.sizes);
  if (plan.written != Py_None) plan.written(args);
  return results;
}

// A CompiledFunction calls this with itself, a tuple of arguments and a dict of keywords.
Object steady(const Shared& shared, const Borrowed* given) {
  Borrowed function = given[0], args = given[1], kwargs = given[2];
  auto in_python = [&] { return function.call(N(_call), args, kwargs); };
  Object state = function.at(N(_state)), speculator = state.at(N(speculator)), nothing(PyTuple_New(0));
  if (!speculator.at(N(_is_predicting)).is_true() || shared.count_function_modes().is_true()) return in_python();
  Object key = speculator.at(N(_sizes_at)).size() ? speculator.call(N(_key), args, kwargs) : nothing;
  Object prediction = speculator.at(N(_predictions)).call(N(get), key);
  Object planned = prediction == Py_None ? none() : prediction.at(N(plan))();
  if (planned == Py_None) return in_python();
  auto& plan = planned.as<Plan>();
  bool follows_inputs = function.at(N(_device)) == Py_None;
  if (follows_inputs && +value_of(shared.chosen_backend) != +plan.backend) return in_python();
  Object way = function.at(N(_route)).at(N(known)).call(N(get), Object(PyLong_FromVoidPtr(plan.code)));
  if (way == Py_None || !way.as<Direct>().holds(way.as<Direct>().target).is_true()) return in_python();
  Object call(PyBaseObject_Type.tp_new(reinterpret_cast<PyTypeObject*>(+shared.call_class), nothing, nullptr));
  Object inputs = inputs_of(shared, plan.keys, args, kwargs);
  if (!launch(shared, plan, call, inputs)) return in_python();

  Object status = state.at(N(status)), runs = status.at(N(runs)), replays = status.at(N(replays));
  call.set(N(state), state);
  call.set(N(pending), Object(PyTuple_Pack(3, +prediction, +inputs, +planned)));
  auto run = [&]() -> std::optional<Object> {
    auto in_call = setting(shared.current_call, call);
    if (!guards_pass(shared, way.as<Direct>(), plan.code, args, kwargs)) return std::nullopt;
    return Object(PyObject_Call(way.as<Direct>().run, args, kwargs));
  };
  auto on_backend = [&] {
    auto chosen = setting(shared.chosen_backend, plan.backend);
    return run();
  };
  std::optional<Object> result;
  bool is_confirmed = false;
  {
    Finally settle{[&] {
      is_confirmed = call.at(N(pending)) == Py_True;
      if (is_confirmed && PyLong_AsLong(speculator.at(N(_patience))) == 1) return count(speculator, N(hits));
      call.set(N(pending), Py_None);
      speculator.call(N(settle), prediction, call, is_confirmed ? Py_True : Py_False);
    }};
    if (auto found = follows_inputs ? run() : on_backend()) result.emplace(*found);
  }
  if (!result) return in_python();
  if (is_confirmed && value_of(shared.current_call).at(N(state)) == Py_None) {
    count(status, N(calls));
  } else {
    function.call(N(_count), is_confirmed ? Py_True : Py_False, runs, replays);
  }
  return *result;
}

template <Object function(const Shared&, const Borrowed*)>
PyObject* builtin(PyObject* shared) {
  auto enter = +[](PyObject* shared, PyObject* const* given, Py_ssize_t) -> PyObject* {
    try {
      return Py_NewRef(+function(Borrowed(shared).as<Shared>(), reinterpret_cast<const Borrowed*>(given)));
    } catch (Raised) {
      return nullptr;
    }
  };
  static PyMethodDef method = {"steady_call", reinterpret_cast<PyCFunction>(enter), METH_FASTCALL};
  return PyCFunction_New(&method, shared);
}

}  // namespace

extern "C" PyObject* devabs_steady(PyObject* shared) { return builtin<steady>(shared); }

extern "C" PyObject* devabs_confirm(PyObject* shared) { return builtin<confirm>(shared); }
