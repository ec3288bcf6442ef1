#include "plan/derivatives/planner.h"

#include <algorithm>
#include <optional>

#include "plan/derivatives/calculus.h"
#include "plan/derivatives/schedule.h"

namespace batchops::derivatives {
namespace {

enum class Mode {
  kForward,   // everything in forward mode
  kReverse,   // Jacobians in reverse mode, and Hessians in forward mode over that
  kAdjoints,  // Jacobians in forward mode, and second derivatives from those and the adjoints
};

Table every_feature(int node, int64_t width) {
  Table table(width);
  for (int feature = 0; feature < width; ++feature) table[feature] = {node, feature};
  return table;
}

// The chosen columns of `node`. Neighbours are computed together, in runs that bridge short gaps.
Table choose(Graph& graph, int node, const std::vector<int>& columns) {
  constexpr int kLongestStep = 4;
  std::map<int, Place> places;
  for (const int column : columns) places[column] = {};
  for (auto run = places.begin(); run != places.end();) {
    const int from = run->first;
    int last = from;
    auto end = run;
    while (end != places.end() && end->first - last <= kLongestStep) last = end++->first;
    const int part = graph.slice(node, from, last - from + 1);
    for (; run != end; ++run) run->second = {part, run->first - from};
  }
  Table table;
  for (const int column : columns) table.push_back(places[column]);
  return table;
}

// A program as a graph, and the quantities that can be asked of it.
class Model {
 public:
  Model(const Program& program, Ints input_widths) : program_(program) {
    Table columns;
    for (const int64_t width : input_widths) {
      inputs.push_back(graph.loaded(width));
      loads.push_back(every_feature(inputs.back(), width));
      columns.insert(columns.end(), loads.back().begin(), loads.back().end());
    }
    forward_.emplace(graph, std::move(columns));
    std::vector<int> nodes;
    for (const Step& step : program.steps) nodes.push_back(lower(step, nodes));
    output_ = nodes.back();
    values = choose(graph, output_, program.outputs);
  }

  std::vector<Table> results(Mode mode) {
    std::vector<Table> tables;
    for (const Quantity quantity : program_.want) tables.push_back(result(quantity, mode));
    return tables;
  }

  Pullback pull_back_output(ReverseMode& reverse, int output) {
    const auto [node, feature] = values[output];
    if (node == kNone) return {};
    return reverse.pull_back({{node, graph.basis_vector(graph[node].width, feature)}}, output);
  }

  Graph graph;
  std::vector<int> inputs;
  std::vector<Table> loads;
  Table values;

 private:
  int lower(const Step& step, const std::vector<int>& nodes) {
    const int stage = nodes.size() + 1, width = step.width;
    const int x = step.source == kNone ? kNone : nodes[step.source];
    const int y = step.other == kNone ? kNone : nodes[step.other];
    const Activation& f = step.activation;
    switch (step.kind) {
      case Step::Kind::kInput:
        return inputs[step.tensor];
      case Step::Kind::kParameter:
        return graph.product(stage, width, {step.tensor}, graph.one());
      case Step::Kind::kLinear:
        return graph.product(stage, width, {step.tensor}, x, step.bias);
      case Step::Kind::kActivation:
        if (f.function != Function::kAffine) return graph.activate(stage, width, f, 0, x);
        if (f.b == 0) return graph.sum(stage, width, {{f.a, 1, {x}}});
        return graph.sum(stage, width, {{f.a, 1, {x}}, {f.b}});
      case Step::Kind::kAdd:
        return graph.sum(stage, width, {{1, 1, {x}}, {1, 1, {y}}});
      case Step::Kind::kMultiply:
        return graph.sum(stage, width, {{1, 2, {x, y}}});
      default:
        std::vector<Piece> pieces = step.pieces;
        for (Piece& piece : pieces) piece.source = nodes[piece.source];
        return graph.gather(stage, width, pieces);
    }
  }

  Place first(Place of, int column) { return {forward_->first(of.slot, column), of.feature}; }

  Place second(Place of, int which) { return {forward_->second(of.slot, which), of.feature}; }

  const Table& jacobian(Mode mode) {
    if (!jacobian_.empty()) return jacobian_;
    ReverseMode reverse(graph);
    for (int output = 0; output < std::ssize(values); ++output) {
      if (mode != Mode::kReverse) {
        for (const int column : program_.wrt) jacobian_.push_back(first(values[output], column));
        continue;
      }
      const Pullback pullback = pull_back_output(reverse, output);
      std::vector<Piece> pieces;
      int width = 0;
      for (size_t i = 0; i < inputs.size(); width += loads[i++].size()) {
        pieces.push_back({pullback.adjoint(inputs[i]), 0, width, int(loads[i].size())});
      }
      const Table row = choose(graph, graph.gather(0, width, pieces), program_.wrt);
      jacobian_.insert(jacobian_.end(), row.begin(), row.end());
    }
    return jacobian_;
  }

  Table divergence() {
    std::vector<Term> terms;
    for (size_t i = 0; i < program_.wrt.size(); ++i) {
      const int value = graph.slice(output_, program_.outputs[i], 1);
      terms.push_back({1, 1, {forward_->first(value, program_.wrt[i])}});
    }
    return {{graph.sum(0, 1, terms), 0}};
  }

  // For each output, one entry for each list of pairs.
  Table second_order(const std::vector<std::vector<Link>>& entries, Mode mode) {
    std::vector<int> operators;
    for (const auto& pairs : entries) operators.push_back(forward_->second_order_operator(pairs));
    Table table;
    ReverseMode reverse(graph);
    for (int output = 0; output < std::ssize(values); ++output) {
      if (mode != Mode::kAdjoints) {
        for (const int which : operators) table.push_back(second(values[output], which));
        continue;
      }
      const Pullback pullback = pull_back_output(reverse, output);
      // A few entries a stage keep the products efficient and the live slots few.
      constexpr int kEntriesPerStage = 6;
      const int first_stage = graph.last_stage() + 1;
      for (int i = 0; i < std::ssize(operators); ++i) {
        const int stage = first_stage + i / kEntriesPerStage;
        table.push_back(
            {forward_->second_from_adjoints(pullback.adjoints, operators[i], stage), 0});
      }
    }
    return table;
  }

  Table hessian_over_reverse() {
    const Table& gradients = jacobian(Mode::kReverse);
    const size_t count = program_.wrt.size();
    Table table;
    for (size_t row = 0; row < gradients.size(); row += count) {
      for (size_t i = 0; i < count; ++i) {
        for (size_t j = 0; j < count; ++j) {
          // Both triangles read one entry, so that the result is exactly symmetric.
          table.push_back(first(gradients[row + std::min(i, j)], program_.wrt[std::max(i, j)]));
        }
      }
    }
    return table;
  }

  Table result(Quantity quantity, Mode mode) {
    if (quantity == Quantity::kValue) return values;
    if (quantity == Quantity::kJacobian) return jacobian(mode);
    if (quantity == Quantity::kDivergence) return divergence();
    if (quantity == Quantity::kHessian && mode == Mode::kReverse) return hessian_over_reverse();
    std::vector<std::vector<Link>> entries(quantity == Quantity::kLaplacian);
    for (const int i : program_.wrt) {
      if (quantity == Quantity::kLaplacian) {
        entries[0].push_back({i, i});
      } else if (quantity == Quantity::kHessianDiagonal) {
        entries.push_back({{i, i}});
      } else {
        for (const int j : program_.wrt) entries.push_back({{i, j}});
      }
    }
    return second_order(entries, mode);
  }

  const Program& program_;
  std::optional<ForwardMode> forward_;
  int output_;
  Table jacobian_;
};

// The modes worth planning. Counting their passes through the model rules out the hopeless ones.
std::vector<Mode> candidate_modes(const Program& program) {
  const auto wants = [&](Quantity quantity) { return std::ranges::count(program.want, quantity); };
  const bool hessian = wants(Quantity::kHessian);
  const int64_t in = program.wrt.size(), out = program.outputs.size();
  const int64_t forward_passes = 1 + in + (hessian ? in * (in + 1) / 2 : 0);
  const int64_t reverse_passes = (1 + out) * (hessian ? 1 + in : 1);
  constexpr int kDecisive = 4;
  const bool reverse =
      (hessian || wants(Quantity::kJacobian)) && reverse_passes <= kDecisive * forward_passes;
  std::vector<Mode> modes;
  if (!reverse || forward_passes <= kDecisive * reverse_passes) modes.push_back(Mode::kForward);
  if (reverse) modes.push_back(Mode::kReverse);
  // This mode spends a few instructions on each entry of each output.
  const int64_t entries = hessian ? in * in : wants(Quantity::kHessianDiagonal) ? in : 0;
  if (entries > 0 && out <= 4 && out * entries <= 4096) modes.push_back(Mode::kAdjoints);
  return modes;
}

template <typename Build>
Plan in_cheapest_mode(const Program& program, const Build& build) {
  std::vector<Plan> plans;
  for (const Mode mode : candidate_modes(program)) plans.push_back(build(mode));
  return std::move(*std::ranges::min_element(plans, {}, cost_per_sample));
}

}  // namespace

Plan plan_derivatives(const Program& program, Ints input_widths) {
  return in_cheapest_mode(program, [&](Mode mode) {
    Model model(program, input_widths);
    return schedule(model.graph, model.loads, model.results(mode), {});
  });
}

Plan plan_backward(const Program& program, Ints input_widths, const std::vector<bool>& needed) {
  return in_cheapest_mode(program, [&](Mode mode) {
    Model model(program, input_widths);
    Graph& graph = model.graph;
    std::vector<Table> loads = model.loads;
    std::map<int, int> adjoints;
    for (Table& table : model.results(mode)) {
      for (Place& place : table) {
        if (place.slot == kNone) continue;
        const auto [entry, is_new] = adjoints.try_emplace(place.slot);
        if (is_new) entry->second = graph.loaded(graph[place.slot].width);
        place.slot = entry->second;
      }
      loads.push_back(std::move(table));
    }
    ReverseMode reverse(graph, {needed.begin() + input_widths.size(), needed.end()});
    const Pullback pullback = reverse.pull_back({adjoints.begin(), adjoints.end()});
    std::vector<Table> stores;
    for (size_t i = 0; i < input_widths.size(); ++i) {
      if (!needed[i]) continue;
      stores.push_back(every_feature(pullback.adjoint(model.inputs[i]), input_widths[i]));
    }
    return schedule(graph, std::move(loads), std::move(stores), pullback.outers);
  });
}

Plan plan_parameter_jacobian(const Program& program, Ints input_widths,
                             const std::vector<bool>& needed) {
  Model model(program, input_widths);
  ReverseMode reverse(model.graph, needed);
  std::vector<int> outers;
  for (int output = 0; output < std::ssize(model.values); ++output) {
    const Pullback pullback = model.pull_back_output(reverse, output);
    outers.insert(outers.end(), pullback.outers.begin(), pullback.outers.end());
  }
  return schedule(model.graph, model.loads, {}, outers);
}

}  // namespace batchops::derivatives
