// Checks that a graph of Python objects still looks as it did when a model was read.
//
// Guards are a flat list of steps over numbered slots. The first slots hold the caller's
// arguments; each step either loads new slots from an earlier one or tests one. Nothing is pinned
// by identity but code and classes, so guards keep no model alive and accept a fresh lambda or a
// copy of the model. They also fetch the tensors that the model holds right now.
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "module/bindings.h"

namespace batchops {
namespace {

namespace py = pybind11;

enum class Op {
  // These load one slot, which stays empty if there is no such thing.
  kConstant,        // operand
  kCall,            // operand()
  kApply,           // operand(source)
  kAttribute,       // getattr(source, operand)
  kClassAttribute,  // operand along the MRO of the class source, with no descriptor run
  kItem,            // source[operand], for a dict
  kCell,            // source.cell_contents
  kType,            // type(source)
  kVars,            // vars(source)
  // These load several.
  kFunction,  // code, globals, defaults, keyword defaults and closure
  kElements,  // of a list or tuple whose length is operand
  kValues,    // of a dict whose keys are the tuple operand
  // These only test.
  kAbsent,
  kIs,
  kIsReferent,  // source is operand(), for a weak reference
  kHasType,     // type(source) is operand()
  kEquals,      // operand has the same type and value
  kSame,        // the slot numbered operand holds the same object, or the same integer
};

struct Step {
  Op op;
  size_t source;
  py::object operand;
  size_t target;  // the first slot loaded
  size_t number;  // how many are loaded, or the other slot of kSame
};

bool refers_to(PyObject* weak, void* object) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* referent = nullptr;
  PyWeakref_GetRef(weak, &referent);
  Py_XDECREF(referent);
  return referent == object;
#else
  return PyWeakref_GetObject(weak) == object && object != Py_None;
#endif
}

bool equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {  // by bits, for NaN and the sign of zero
    const double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

bool equal_keys(PyObject* a, PyObject* b) {
  if (a == b) return true;
  const auto held = py::reinterpret_borrow<py::object>(a);
  return equal(a, b);
}

// Slots own their objects, because a step may run Python code and so let another thread in.
using Slots = std::vector<py::object>;

class Guards {
 public:
  Guards(size_t arguments, const std::vector<std::tuple<Op, size_t, py::object>>& steps,
         std::vector<size_t> distinct, std::vector<size_t> fetched)
      : arguments_(arguments),
        used_(arguments),
        distinct_(std::move(distinct)),
        fetched_(std::move(fetched)) {
    for (const auto& [op, source, operand] : steps) {
      Step step{op, source, operand, used_.size(), count_loads(op, operand)};
      used_.at(source) = true;
      used_.resize(used_.size() + step.number);
      if (op == Op::kSame) used_.at(step.number = operand.cast<size_t>()) = true;
      steps_.push_back(std::move(step));
    }
    for (size_t slot : distinct_) used_.at(slot) = true;
    for (size_t slot : fetched_) used_.at(slot) = true;
  }

  // The fetched objects as a list, or null if a guard fails.
  py::object match(const py::tuple& arguments) const {
    if (arguments.size() != arguments_) return {};
    Slots slots(used_.size());
    for (size_t i = 0; i < arguments_; ++i) slots[i] = arguments[i];
    for (const Step& step : steps_) {
      if (run(step, slots)) continue;
      if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        throw py::error_already_set();
      }
      PyErr_Clear();
      return {};
    }
    if (!all_distinct(slots)) return {};
    py::list fetched(fetched_.size());
    for (size_t i = 0; i < fetched_.size(); ++i) {
      if (!slots[fetched_[i]]) return {};
      PyList_SET_ITEM(fetched.ptr(), i, slots[fetched_[i]].inc_ref().ptr());
    }
    return fetched;
  }

 private:
  static size_t count_loads(Op op, const py::object& operand) {
    if (op == Op::kFunction) return 5;
    if (op == Op::kElements) return operand.cast<size_t>();
    const bool valid = op == Op::kValues           ? PyTuple_Check(operand.ptr())
                       : op == Op::kClassAttribute ? PyUnicode_Check(operand.ptr())
                       : op == Op::kIsReferent || op == Op::kHasType
                           ? PyWeakref_CheckRef(operand.ptr())
                           : true;
    if (!valid) throw py::type_error("a guard's operand has the wrong type");
    return op == Op::kValues ? py::len(operand) : op < Op::kFunction ? 1 : 0;
  }

  bool all_distinct(const Slots& slots) const {
    std::vector<PyObject*> objects(distinct_.size());
    for (size_t i = 0; i < objects.size(); ++i) objects[i] = slots[distinct_[i]].ptr();
    std::sort(objects.begin(), objects.end());
    return std::adjacent_find(objects.begin(), objects.end()) == objects.end();
  }

  void load(Slots& slots, size_t slot, PyObject* borrowed) const {
    if (used_[slot]) slots[slot] = py::reinterpret_borrow<py::object>(borrowed);
  }

  static bool take(Slots& slots, size_t slot, PyObject* owned) {
    slots[slot] = py::reinterpret_steal<py::object>(owned);
    return owned != nullptr;
  }

  bool load_values(const Step& step, PyObject* dict, Slots& slots) const {
    if (!PyDict_Check(dict) || size_t(PyDict_GET_SIZE(dict)) != step.number) return false;
    PyObject* keys = step.operand.ptr();
    if (step.number > 1 && PyODict_Check(dict)) {  // it keeps its order apart from its entries
      const auto order = py::reinterpret_steal<py::object>(PySequence_Tuple(dict));
      if (!order || !equal(order.ptr(), keys)) return false;
      for (size_t i = 0; i < step.number; ++i) {
        load(slots, step.target + i, PyDict_GetItem(dict, PyTuple_GET_ITEM(keys, i)));
      }
      return true;
    }
    Py_ssize_t position = 0;
    for (size_t i = 0; i < step.number; ++i) {
      PyObject *key, *value;
      if (!PyDict_Next(dict, &position, &key, &value)) return false;
      load(slots, step.target + i, value);
      if (!equal_keys(key, PyTuple_GET_ITEM(keys, i))) return false;
    }
    return true;
  }

  bool run(const Step& step, Slots& slots) const {
    PyObject* source = slots[step.source].ptr();
    PyObject* operand = step.operand.ptr();
    const size_t target = step.target;
    if (!source) return step.op == Op::kAbsent;
    switch (step.op) {
      case Op::kConstant:
        load(slots, target, operand);
        return true;
      case Op::kCall:
        return take(slots, target, PyObject_CallNoArgs(operand));
      case Op::kApply:
        return take(slots, target, PyObject_CallOneArg(operand, source));
      case Op::kAttribute:
        if (take(slots, target, PyObject_GetAttr(source, operand))) return true;
        if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return false;
        PyErr_Clear();
        return true;
      case Op::kClassAttribute:
        if (!PyType_Check(source)) return false;
        // CPython's cached look-up, which pybind11 itself relies on; there is no public spelling.
        load(slots, target, _PyType_Lookup(reinterpret_cast<PyTypeObject*>(source), operand));
        return true;
      case Op::kItem:
        if (!PyDict_Check(source)) return false;
        load(slots, target, PyDict_GetItemWithError(source, operand));
        return slots[target] || !PyErr_Occurred();
      case Op::kCell:
        if (!PyCell_Check(source)) return false;
        load(slots, target, PyCell_GET(source));
        return true;
      case Op::kType:
        load(slots, target, reinterpret_cast<PyObject*>(Py_TYPE(source)));
        return true;
      case Op::kVars:
        return take(slots, target, PyObject_GenericGetDict(source, nullptr));
      case Op::kFunction:
        if (!PyFunction_Check(source)) return false;
        load(slots, target, PyFunction_GetCode(source));
        load(slots, target + 1, PyFunction_GetGlobals(source));
        load(slots, target + 2, PyFunction_GetDefaults(source));
        load(slots, target + 3, PyFunction_GetKwDefaults(source));
        load(slots, target + 4, PyFunction_GetClosure(source));
        return true;
      case Op::kElements:
        if (!PyTuple_Check(source) && !PyList_Check(source)) return false;
        if (size_t(PySequence_Fast_GET_SIZE(source)) != step.number) return false;
        for (size_t i = 0; i < step.number; ++i) {
          load(slots, target + i, PySequence_Fast_GET_ITEM(source, i));
        }
        return true;
      case Op::kValues:
        return load_values(step, source, slots);
      case Op::kAbsent:
        return false;
      case Op::kIs:
        return source == operand;
      case Op::kIsReferent:
        return refers_to(operand, source);
      case Op::kHasType:
        return refers_to(operand, Py_TYPE(source));
      case Op::kEquals:
        return equal(source, operand);
      case Op::kSame: {
        PyObject* other = slots[step.number].ptr();
        return source == other || (other && PyLong_CheckExact(source) && equal(source, other));
      }
    }
    return false;
  }

  size_t arguments_;
  std::vector<Step> steps_;
  std::vector<char> used_;  // for each slot, whether anything reads it
  std::vector<size_t> distinct_;
  std::vector<size_t> fetched_;
};

// Values with their guards, most recently used first. The GIL orders every change to the list.
class GuardedCache {
 public:
  explicit GuardedCache(size_t capacity) : capacity_(capacity) {}

  void add(const Guards& guards, py::object value) {
    entries_.insert(entries_.begin(), std::make_shared<Entry>(Entry{guards, std::move(value)}));
    if (entries_.size() <= capacity_) return;
    const auto oldest = std::move(entries_.back());  // freeing it may run Python code
    entries_.pop_back();
  }

  py::object find(const py::args& arguments) {
    for (size_t i = 0; i < entries_.size(); ++i) {
      const auto entry = entries_[i];
      const py::object fetched = entry->guards.match(arguments);
      if (!fetched) continue;
      const auto place = std::find(entries_.begin(), entries_.end(), entry);
      if (place != entries_.end()) std::rotate(entries_.begin(), place, place + 1);
      return py::make_tuple(entry->value, fetched);
    }
    return py::none();
  }

  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    Guards guards;
    py::object value;
  };

  size_t capacity_;
  std::vector<std::shared_ptr<Entry>> entries_;
};

}  // namespace

void bind_guards(py::module_& module) {
  py::enum_<Op>(module, "Op")
      .value("CONSTANT", Op::kConstant)
      .value("CALL", Op::kCall)
      .value("APPLY", Op::kApply)
      .value("ATTRIBUTE", Op::kAttribute)
      .value("CLASS_ATTRIBUTE", Op::kClassAttribute)
      .value("ITEM", Op::kItem)
      .value("CELL", Op::kCell)
      .value("TYPE", Op::kType)
      .value("VARS", Op::kVars)
      .value("FUNCTION", Op::kFunction)
      .value("ELEMENTS", Op::kElements)
      .value("VALUES", Op::kValues)
      .value("ABSENT", Op::kAbsent)
      .value("IS", Op::kIs)
      .value("IS_REFERENT", Op::kIsReferent)
      .value("HAS_TYPE", Op::kHasType)
      .value("EQUALS", Op::kEquals)
      .value("SAME", Op::kSame);
  py::class_<Guards>(module, "Guards")
      .def(py::init<size_t, const std::vector<std::tuple<Op, size_t, py::object>>&,
                    std::vector<size_t>, std::vector<size_t>>())
      .def("hold", [](const Guards& guards, const py::args& arguments) {
        return static_cast<bool>(guards.match(arguments));
      });
  py::class_<GuardedCache>(module, "GuardedCache")
      .def(py::init<size_t>())
      .def("add", &GuardedCache::add)
      .def("find", &GuardedCache::find,
           "The first value whose guards hold and what they fetched, or None.")
      .def("__len__", &GuardedCache::size);
}

}  // namespace batchops
