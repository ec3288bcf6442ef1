// Pads and joins lists and NumPy arrays of token ids, reading each straight into its place.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <bit>

#include "module/bindings.h"
#include "plan/tokens/ragged.h"

namespace batchops {
namespace {

namespace py = pybind11;

[[noreturn]] void refuse_change(Sample sample) { refuse(sample, " changed while it was read"); }

bool is_list_or_tuple(py::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// A plain ndarray is a built-in type, and is spared the search for an attribute.
bool may_have_mask(py::handle array) {
  return PyType_HasFeature(Py_TYPE(array.ptr()), Py_TPFLAGS_HEAPTYPE) && py::hasattr(array, "mask");
}

// Empty unless `object` is a NumPy array that can be read as it lies.
std::optional<IdArray> id_array(py::handle object) {
  using enum IntegerType;
  constexpr IntegerType kTypes[2][4] = {{kUInt8, kUInt16, kUInt32, kUInt64},
                                        {kInt8, kInt16, kInt32, kInt64}};
  constexpr char kSwapped = std::endian::native == std::endian::little ? '>' : '<';
  if (!py::isinstance<py::array>(object) || may_have_mask(object)) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  const char kind = dtype.kind();
  const bool is_integer = kind == 'i' || kind == 'u' || kind == 'b';
  if (array.ndim() != 1 || !is_integer || dtype.byteorder() == kSwapped) return std::nullopt;
  return IdArray{static_cast<const char*>(array.data()), array.shape()[0], array.strides()[0],
                 kTypes[kind == 'i'][std::countr_zero(static_cast<size_t>(dtype.itemsize()))]};
}

int64_t read_int(PyObject* integer, Sample sample, int64_t item) {
  int overflow;
  const int64_t id = PyLong_AsLongLongAndOverflow(integer, &overflow);
  if (overflow) refuse_overflow(sample, item);
  return id;
}

// Calls __index__, which may do anything, so `object` is a reference of our own.
int64_t read_index(py::object object, Sample sample, int64_t item) {
  const auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(object.ptr()));
  if (integer) return read_int(integer.ptr(), sample, item);
  if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw py::error_already_set();
  PyErr_Clear();
  refuse<py::type_error>(sample, ": item ", item, " must be an integer, not ",
                         py::type::of(object).attr("__name__").cast<std::string>());
}

void read_items(PyObject* sequence, int64_t length, int64_t* out, Sample sample) {
  for (int64_t i = 0; i < length; ++i) {
    if (PySequence_Fast_GET_SIZE(sequence) != length) refuse_change(sample);
    // No Python code runs while the items are ints, so the list stays where it is.
    PyObject* const* items = PySequence_Fast_ITEMS(sequence);
    while (i < length && PyLong_Check(items[i])) {
      PyObject* const integer = items[i];
      const int64_t id = read_int(integer, sample, i);
      do {  // masks and token types are long runs of one object
        out[i++] = id;
      } while (i < length && items[i] == integer);
    }
    if (i < length) out[i] = read_index(py::reinterpret_borrow<py::object>(items[i]), sample, i);
  }
}

class Sequences {
 public:
  // `convert` turns any other sequence into a list or an array, or raises TypeError.
  Sequences(const py::tuple& samples, std::string_view field, const py::function& convert)
      : field_(field) {
    held_.reserve(samples.size());
    lengths_.reserve(samples.size());
    for (const py::handle sample : samples) {
      if (hold(sample)) continue;
      const Sample name{std::ssize(held_), field_};
      try {
        if (!hold(convert(sample))) refuse<py::type_error>(name, " cannot be read as token ids");
      } catch (const py::error_already_set& fault) {
        if (!fault.matches(PyExc_TypeError)) throw;
        refuse<py::type_error>(name, ": ", std::string(py::str(fault.value())));
      }
    }
  }

  Ints lengths() const { return lengths_; }

  // Python code may have run since the sequence was measured, so it is looked at afresh.
  void copy_to(int64_t row, int64_t* out) const {
    const Sample sample{row, field_};
    const py::handle held = held_[row];
    if (is_list_or_tuple(held)) return read_items(held.ptr(), lengths_[row], out, sample);
    const std::optional<IdArray> array = id_array(held);
    if (!array || array->length != lengths_[row]) refuse_change(sample);
    array->copy_to(out, sample);
  }

 private:
  bool hold(py::handle sequence) {
    if (is_list_or_tuple(sequence)) {
      lengths_.push_back(PySequence_Fast_GET_SIZE(sequence.ptr()));
    } else if (const std::optional<IdArray> array = id_array(sequence)) {
      lengths_.push_back(array->length);
    } else {
      return false;
    }
    held_.push_back(py::reinterpret_borrow<py::object>(sequence));
    return true;
  }

  std::string_view field_;
  std::vector<py::object> held_;
  std::vector<int64_t> lengths_;
};

py::tuple pad_sequences(const py::tuple& samples, std::string_view field,
                        const py::function& convert, int64_t value, bool left, int64_t multiple_of,
                        std::optional<int64_t> max_length) {
  const Sequences sequences(samples, field, convert);
  const Ints lengths = sequences.lengths();
  const Padding padding = plan_padding(lengths, value, left, multiple_of, max_length);
  const int64_t rows = lengths.size();
  py::array_t<int64_t> padded({rows, padding.width});
  py::array_t<bool> mask({rows, padding.width});
  int64_t* const padded_data = padded.mutable_data();
  bool* const mask_data = mask.mutable_data();
  for (int64_t row = 0; row < rows; ++row) {
    sequences.copy_to(row, padding.frame(row, lengths[row], padded_data, mask_data));
  }
  return py::make_tuple(padded, mask);
}

py::array join_sequences(const py::tuple& samples, const py::function& convert,
                         std::optional<int64_t> separator) {
  const Sequences sequences(samples, "sequences", convert);
  const std::vector<int64_t> starts = plan_joining(sequences.lengths(), separator.has_value());
  py::array_t<int64_t> joined(starts.back());
  int64_t* const out = joined.mutable_data();
  for (size_t row = 0; row + 1 < starts.size(); ++row) {
    sequences.copy_to(row, out + starts[row]);
    if (separator) out[starts[row + 1] - 1] = *separator;
  }
  return joined;
}

}  // namespace

void bind_sequences(py::module_& module) {
  module.def("pad_sequences", pad_sequences);
  module.def("join_sequences", join_sequences);
}

}  // namespace batchops
