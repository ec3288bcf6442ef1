#include "plan/derivatives/planner.h"

#include <algorithm>
#include <optional>

#include "plan/derivatives/adjoint_hessian.h"
#include "plan/derivatives/calculus.h"
#include "plan/derivatives/schedule.h"

namespace batchops::derivatives {
namespace {

enum class Mode {
  kForward,   // everything in forward mode
  kReverse,   // Jacobians in reverse mode, and Hessians in forward mode over that
  kAdjoints,  // Jacobians in forward mode, and second derivatives from those and the adjoints
  kBlocks,    // the same in blocks of entries, and Jacobians in reverse mode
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
  // `blocked` is what Mode::kBlocks does.
  explicit Model(const Problem& problem, Blocked blocked = Blocked::kAll)
      : graph(problem.parameter_count),
        program_(problem.program),
        processor_(problem.processor),
        blocked_(blocked) {
    const Program& program = problem.program;
    Table columns;
    for (const int64_t width : problem.input_widths) {
      inputs.push_back(graph.loaded(width));
      loads.push_back(every_feature(inputs.back(), width));
      columns.insert(columns.end(), loads.back().begin(), loads.back().end());
    }
    forward_.emplace(graph, std::move(columns), processor_);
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

  // The outer products that make up each output's Jacobian in the chosen parameters.
  std::vector<int> parameter_jacobian(const std::vector<bool>& chosen) {
    ReverseMode reverse(graph, chosen);
    std::vector<int> outers;
    for (int output = 0; output < std::ssize(values); ++output) {
      std::ranges::copy(pull_back_output(reverse, output).outers, std::back_inserter(outers));
    }
    return outers;
  }

  Graph graph;
  std::vector<int> inputs;
  std::vector<Table> loads;
  Table values;

 private:
  Pullback pull_back_output(ReverseMode& reverse, int output) {
    const auto [node, feature] = values[output];
    if (node == kNone) return {};
    return reverse.pull_back({{node, graph.basis_vector(graph[node].width, feature)}}, output);
  }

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
        if (const int one = repeated_feature(stage, pieces); one != kNone) {
          return graph.product(stage, width, {kOnes}, one);
        }
        return graph.gather(stage, width, pieces);
    }
  }

  // The one feature that many pieces broadcast, as in a normalisation, or else kNone.
  int repeated_feature(int stage, const std::vector<Piece>& pieces) {
    const auto repeats = [&](Piece piece) {
      return piece.source == pieces[0].source && piece.from == pieces[0].from && piece.length == 1;
    };
    if (pieces.size() < 4 || !std::ranges::all_of(pieces, repeats)) return kNone;
    return graph.gather(stage, 1, {pieces[0]});
  }

  Place first(Place of, int column) { return {forward_->first(of.slot, column), of.feature}; }

  Place second(Place of, int which) { return {forward_->second(of.slot, which), of.feature}; }

  const Table& jacobian(Mode mode) {
    if (!jacobian_.empty()) return jacobian_;
    ReverseMode reverse(graph);
    for (int output = 0; output < std::ssize(values); ++output) {
      if (mode == Mode::kForward || mode == Mode::kAdjoints) {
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

  // With one hidden layer, the divergence is the dot product of its slopes and a uniform vector.
  std::optional<int> divergence_of_one_layer() {
    const std::vector<int>& wrt = program_.wrt;
    if (processor_ != Processor::kCpu || wrt.size() < kFewestTermsComputedOnce) return {};
    if (output_ == kNone || graph[output_].op != Op::kProduct) return {};
    const Node &last = graph[output_], &hidden = graph[last.source];
    if (hidden.op != Op::kActivate || !forward_->has_uniform_tangents(hidden.source, wrt))
      return {};
    std::vector<Term> terms;
    for (size_t i = 0; i < wrt.size(); ++i) {
      const int basis = graph.basis_vector(last.width, program_.outputs[i]);
      const int row = graph.product(0, hidden.width, last.matrix.transpose(), basis);
      terms.push_back({1, 2, {row, forward_->first(hidden.source, wrt[i])}});
    }
    const int slopes =
        graph.activate(hidden.stage, hidden.width, hidden.activation, 1, hidden.source);
    return graph.dots(last.stage, {graph.sum(0, hidden.width, terms)}, slopes);
  }

  Table divergence() {
    if (const std::optional<int> found = divergence_of_one_layer()) return {{*found, 0}};
    std::vector<Term> terms;
    for (size_t i = 0; i < program_.wrt.size(); ++i) {
      const int value = graph.slice(output_, program_.outputs[i], 1);
      terms.push_back({1, 1, {forward_->first(value, program_.wrt[i])}});
    }
    return {{graph.sum(0, 1, terms), 0}};
  }

  // For each output, one entry for each list of pairs.
  Table second_order(const std::vector<std::vector<Link>>& entries, Mode mode) {
    if (mode == Mode::kAdjoints || mode == Mode::kBlocks) {
      ReverseMode reverse(graph);
      std::vector<std::map<int, int>> adjoints;
      for (int output = 0; output < std::ssize(values); ++output) {
        adjoints.push_back(pull_back_output(reverse, output).adjoints);
      }
      return second_from_adjoints(graph, *forward_, adjoints, entries,
                                  mode == Mode::kBlocks ? blocked_ : Blocked::kNone);
    }
    std::vector<int> operators;
    for (const auto& pairs : entries) operators.push_back(forward_->second_order_operator(pairs));
    Table table;
    for (const Place value : values) {
      for (const int which : operators) table.push_back(second(value, which));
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
  Processor processor_;
  Blocked blocked_;
  std::optional<ForwardMode> forward_;
  int output_;
  Table jacobian_;
};

// The modes worth planning. Counting their passes through the model rules out the hopeless ones.
std::vector<Mode> candidate_modes(const Problem& problem, Blocked blocked) {
  const Program& program = problem.program;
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
  const bool few_entries = out * entries <= 4096;
  if (entries > 0 && out <= 4 && few_entries) modes.push_back(Mode::kAdjoints);
  const bool one_layer =
      std::ranges::count(program.steps, Step::Kind::kActivation, &Step::kind) < 2;
  if (problem.processor == Processor::kCpu && out < entries &&
      (blocked == Blocked::kAll || few_entries || one_layer)) {
    modes.push_back(Mode::kBlocks);
  }
  return modes;
}

template <typename Build>
Plan in_cheapest_mode(const Problem& problem, Blocked blocked, const Build& build) {
  std::vector<Plan> plans;
  for (const Mode mode : candidate_modes(problem, blocked)) {
    Model model(problem, blocked);
    plans.push_back(build(model, mode));
  }
  return std::move(*std::ranges::min_element(plans, {}, cost_per_sample));
}

// Replaces each node in `tables` by one that loads its adjoint, and returns the two together.
std::vector<Link> load_adjoints(Graph& graph, std::vector<Table>& tables) {
  std::map<int, int> adjoints;
  for (Table& table : tables) {
    for (Place& place : table) {
      if (place.slot == kNone) continue;
      const auto [entry, is_new] = adjoints.try_emplace(place.slot);
      if (is_new) entry->second = graph.loaded(graph[place.slot].width);
      place.slot = entry->second;
    }
  }
  return {adjoints.begin(), adjoints.end()};
}

// Schedules a plan, with the prologue and epilogue of its derived matrices if it has any.
Plan schedule_all(Graph& graph, std::vector<Table> loads, std::vector<Table> stores,
                  const std::vector<int>& outers = {}, const std::vector<bool>& needed = {}) {
  std::vector<Derived> derived;
  std::vector<Table> matrices;
  for (const std::vector<int>& rows : graph.derived()) {
    derived.push_back({int(rows.size()), graph[rows[0]].width});
    Table& table = matrices.emplace_back();
    for (const int row : rows) {
      std::ranges::copy(every_feature(row, graph[row].width), std::back_inserter(table));
    }
  }
  std::unique_ptr<Plan> epilogue;
  if (!derived.empty() && !outers.empty()) {
    std::vector<Table> gradients = matrices;
    const std::vector<Link> seeds = load_adjoints(graph, gradients);
    const Pullback pullback = ReverseMode(graph, needed).pull_back(seeds);
    epilogue = std::make_unique<Plan>(schedule(graph, std::move(gradients), {}, pullback.outers));
  }
  Plan plan = schedule(graph, std::move(loads), std::move(stores), outers);
  if (derived.empty()) return plan;
  plan.derived = std::move(derived);
  plan.prologue = std::make_unique<Plan>(schedule(graph, {}, std::move(matrices), {}));
  plan.epilogue = std::move(epilogue);
  return plan;
}

// Loads the inputs and then `gradients`, and passes the seeds back.
Plan schedule_backward(Model& model, const std::vector<Link>& seeds, std::vector<Table> gradients,
                       const std::vector<bool>& needed) {
  const std::vector<bool> parameters(needed.begin() + model.inputs.size(), needed.end());
  const Pullback pullback = ReverseMode(model.graph, parameters).pull_back(seeds);
  std::vector<Table> stores;
  for (size_t i = 0; i < model.inputs.size(); ++i) {
    if (!needed[i]) continue;
    stores.push_back(every_feature(pullback.adjoint(model.inputs[i]), model.loads[i].size()));
  }
  gradients.insert(gradients.begin(), model.loads.begin(), model.loads.end());
  return schedule_all(model.graph, std::move(gradients), std::move(stores), pullback.outers,
                      parameters);
}

}  // namespace

Plan plan_derivatives(const Problem& problem) {
  return in_cheapest_mode(problem, Blocked::kAll, [&](Model& model, Mode mode) {
    return schedule_all(model.graph, model.loads, model.results(mode));
  });
}

Plan plan_backward(const Problem& problem, const std::vector<bool>& needed) {
  return in_cheapest_mode(problem, Blocked::kUniform, [&](Model& model, Mode mode) {
    std::vector<Table> gradients = model.results(mode);
    const std::vector<Link> seeds = load_adjoints(model.graph, gradients);
    return schedule_backward(model, seeds, std::move(gradients), needed);
  });
}

Plan plan_parameter_jacobian(const Problem& problem, const std::vector<bool>& chosen) {
  Model model(problem);
  return schedule(model.graph, model.loads, {}, model.parameter_jacobian(chosen));
}

Plan plan_parameter_jacobian_backward(const Problem& problem, const std::vector<bool>& chosen,
                                      const std::vector<bool>& needed) {
  Model model(problem);
  Graph& graph = model.graph;
  std::vector<Link> seeds;
  for (const int number : model.parameter_jacobian(chosen)) {
    const Node& outer = graph[number];
    Matrix gradient = outer.matrix;
    gradient.output = outer.output;
    const int stage = outer.stage, depth = graph[outer.source].width;
    seeds.push_back({outer.left, graph.product(stage, outer.width, gradient, outer.source)});
    seeds.push_back({outer.source, graph.product(stage, depth, gradient.transpose(), outer.left)});
  }
  return schedule_backward(model, seeds, {}, needed);
}

}  // namespace batchops::derivatives
