#include "plan/derivatives/program.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <initializer_list>
#include <limits>

namespace batchops::derivatives {
namespace {

constexpr std::string_view kFormat = "format 1";
constexpr int64_t kMaxWidth = 1 << 24;
constexpr size_t kMaxSteps = 4096;
constexpr int64_t kMaxResultsPerSample = 1 << 28;

// The words of one clause.
class Words {
 public:
  explicit Words(std::string_view clause) : clause_(clause), rest_(clause) {}

  bool done() const { return rest_.empty(); }

  void expect(bool condition, const char* what) const {
    require(condition, "program: expected ", what, " in '", clause_.substr(0, 80), "'");
  }

  int choice(std::initializer_list<std::string_view> names, const char* what) {
    const auto found = std::find(names.begin(), names.end(), next());
    expect(found != names.end(), what);
    return found - names.begin();
  }

  int64_t number(int64_t lowest, int64_t highest, const char* what) {
    const std::string_view word = next();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    expect(error == std::errc() && end == word.data() + word.size(), what);
    expect(lowest <= value && value <= highest, what);
    return value;
  }

  double real() {
    using Limits = std::numeric_limits<int64_t>;
    return std::bit_cast<double>(number(Limits::min(), Limits::max(), "the bits of a double"));
  }

 private:
  std::string_view next() {
    const std::string_view word = rest_.substr(0, rest_.find(' '));
    rest_.remove_prefix(std::min(word.size() + 1, rest_.size()));
    return word;
  }

  std::string_view clause_, rest_;
};

Step parse_step(Words& words, const std::vector<Step>& earlier) {
  Step step;
  step.kind = Step::Kind(words.choice(
      {"input", "parameter", "linear", "activation", "add", "multiply", "columns"}, "a step"));
  step.width = words.number(0, kMaxWidth, "a width");
  const auto source = [&] { return words.number(0, std::ssize(earlier) - 1, "an earlier step"); };
  const auto source_as_wide = [&] {
    const int index = source();
    words.expect(earlier[index].width == step.width, "a source as wide as the step");
    return index;
  };
  switch (step.kind) {
    case Step::Kind::kInput:
    case Step::Kind::kParameter:
      step.tensor = words.number(0, kMaxWidth, "a tensor's position");
      break;
    case Step::Kind::kLinear:
      step.source = source();
      step.tensor = words.number(0, kMaxWidth, "a weight's position");
      step.bias = words.number(kNone, kMaxWidth, "a bias's position");
      break;
    case Step::Kind::kActivation:
      step.source = source_as_wide();
      step.activation.function = Function(words.number(0, kFunctionCount - 1, "a function"));
      step.activation.a = words.real();
      step.activation.b = words.real();
      break;
    case Step::Kind::kAdd:
    case Step::Kind::kMultiply:
      step.source = source_as_wide();
      step.other = source_as_wide();
      break;
    case Step::Kind::kColumns:
      for (int filled = 0; filled < step.width; filled += step.pieces.back().length) {
        const int index = source();
        const int from = words.number(0, earlier[index].width - 1, "a feature of the source");
        const int most = std::min(earlier[index].width - from, step.width - filled);
        step.pieces.push_back({index, from, filled, int(words.number(1, most, "a run that fits"))});
      }
  }
  words.expect(words.done(), "fewer words");
  return step;
}

std::vector<int> parse_columns(Words words, const char* name, int64_t limit) {
  words.choice({name}, name);
  std::vector<int> columns;
  while (!words.done()) {
    const int first = words.number(0, limit - 1, "a column in range");
    const int64_t most = std::min(limit - first, kMaxWidth - std::ssize(columns));
    const int length = words.number(1, most, "a run that fits");
    for (int i = 0; i < length; ++i) columns.push_back(first + i);
  }
  return columns;
}

}  // namespace

Program parse_program(std::string_view text) {
  const std::string_view header = text.substr(0, text.find(';'));
  require(header == kFormat, "program: expected '", kFormat, "' in '", header.substr(0, 80),
          "'; a later format needs a later batchops");
  std::vector<Words> clauses;
  for (size_t begin = header.size() + 1, end; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(';', begin), text.size());
    clauses.emplace_back(text.substr(begin, end - begin));
  }
  require(clauses.size() > 3, "program: expected want, wrt, outputs and at least one step");
  require(clauses.size() - 3 <= kMaxSteps, "program: more than ", kMaxSteps, " steps");

  Program program;
  for (size_t i = 3; i < clauses.size(); ++i) {
    program.steps.push_back(parse_step(clauses[i], program.steps));
  }
  program.wrt = parse_columns(clauses[1], "wrt", kMaxWidth);
  program.outputs = parse_columns(clauses[2], "outputs", program.steps.back().width);
  clauses[0].choice({"want"}, "want");
  while (!clauses[0].done()) {
    const auto quantity = Quantity(clauses[0].choice(
        {"value", "jacobian", "divergence", "laplacian", "hessian_diagonal", "hessian"},
        "a quantity"));
    require(quantity != Quantity::kDivergence || program.wrt.size() == program.outputs.size(),
            "divergence needs as many outputs as wrt columns, but got ", program.outputs.size(),
            " and ", program.wrt.size());
    double count = 1;
    for (const int64_t size : result_shape(program, quantity)) count *= size;
    require(count <= kMaxResultsPerSample, "want: ", count, " results a sample are too many");
    program.want.push_back(quantity);
  }
  return program;
}

void check_shapes(const Program& program, Ints input_widths, std::span<const Ints> parameters) {
  const auto check_parameter = [&](int index, std::initializer_list<int64_t> shape) {
    require(index < std::ssize(parameters), "parameters: the program reads number ", index,
            ", but got ", parameters.size());
    require(std::ranges::equal(parameters[index], shape), "parameters[", index,
            "] must have shape ", Ints(shape), ", but has ", parameters[index]);
  };
  for (const Step& step : program.steps) {
    if (step.kind == Step::Kind::kInput) {
      require(step.tensor < std::ssize(input_widths), "inputs: the program reads number ",
              step.tensor, ", but got ", input_widths.size());
      require(input_widths[step.tensor] == step.width, "inputs[", step.tensor, "] must have ",
              step.width, " features, but has ", input_widths[step.tensor]);
    } else if (step.kind == Step::Kind::kParameter) {
      check_parameter(step.tensor, {step.width});
    } else if (step.kind == Step::Kind::kLinear) {
      check_parameter(step.tensor, {step.width, program.steps[step.source].width});
      if (step.bias != kNone) check_parameter(step.bias, {step.width});
    }
  }
  int64_t columns = 0;
  for (const int64_t width : input_widths) {
    require(width <= kMaxWidth - columns, "inputs have more than ", kMaxWidth, " features");
    columns += width;
  }
  for (const int column : program.wrt) {
    require(column < columns, "wrt names column ", column, ", but inputs have ", columns);
  }
}

std::vector<int64_t> result_shape(const Program& program, Quantity quantity) {
  const int64_t out = program.outputs.size(), in = program.wrt.size();
  switch (quantity) {
    case Quantity::kDivergence:
      return {};
    case Quantity::kValue:
    case Quantity::kLaplacian:
      return {out};
    case Quantity::kHessian:
      return {out, in, in};
    default:
      return {out, in};
  }
}

}  // namespace batchops::derivatives
