// Forward- and reverse-mode differentiation of a graph. Derivatives are nodes like any other, so
// the modes compose: a backward pass is the reverse mode of a graph that holds derivatives.
#pragma once

#include <algorithm>
#include <map>
#include <unordered_map>
#include <vector>

#include "plan/derivatives/graph.h"

namespace batchops::derivatives {

// A shorter uniform sum does not repay the run of a prologue.
constexpr size_t kFewestTermsComputedOnce = 4;

// Two input columns, or a node and its adjoint.
using Link = std::pair<int, int>;

// Part of a node's second derivative along columns i and j: `factor` times the tangent of `left`
// along i and that of `right` along j.
struct Bend {
  int node;
  Term factor;
  int left, right;

  Term times(std::initializer_list<int> more) const {
    Term term = factor;
    for (const int each : more) term.factors.at(term.count++) = each;
    return term;
  }
};

class ForwardMode {
 public:
  // `columns` holds the loaded node and the feature of each input column.
  ForwardMode(Graph& graph, Table columns, Processor processor)
      : graph_(graph), columns_(std::move(columns)), processor_(processor) {}

  // d node / d column
  int first(int node, int column);

  // True of whatever is linear in the inputs, such as a first layer.
  bool has_uniform_tangents(int node, const std::vector<int>& columns);

  // Names the operator that sums d^2 / (dx_i dx_j) over pairs of columns. One pair gives an
  // entry of the Hessian. The Laplacian is many pairs, yet travels as one vector.
  int second_order_operator(std::vector<Link> pairs);
  int second(int node, int second_order_operator);
  const std::vector<Link>& pairs_of(int which) const { return operators_[which]; }

  // The parts of a model node's second derivative that are products of first derivatives.
  std::vector<Bend> bends(int node);

  // The products of a bend's tangents, summed over an operator's pairs.
  int tangent_products(const Bend& bend, int second_order_operator, int stage);

 private:
  using Memo = std::unordered_map<int64_t, int>;

  // derive(node), which is called once for each node and only after it has been for the operands.
  template <typename Derive>
  int memoized(Memo& memo, int node, int direction, const Derive& derive);

  std::vector<Term> curvature(int node, int second_order_operator);

  template <typename Derive>
  int chain_rule(const Node& node, const Derive& derive, std::vector<Term> extra_terms);

  Graph& graph_;
  Table columns_;
  Processor processor_;
  std::vector<std::vector<Link>> operators_;
  std::map<std::vector<Link>, int> operator_numbers_;
  Memo firsts_, seconds_;
};

struct Pullback {
  std::map<int, int> adjoints;  // of each node that was reached
  std::vector<int> outers;      // the nodes that make up the parameters' gradients

  int adjoint(int node) const {
    const auto found = adjoints.find(node);
    return found == adjoints.end() ? kNone : found->second;
  }
};

class ReverseMode {
 public:
  // Serves the nodes that the graph holds now. `needed` flags the parameters that get gradients.
  explicit ReverseMode(Graph& graph, std::vector<bool> needed = {})
      : graph_(graph), needed_(std::move(needed)), turning_stage_(graph.last_stage() + 1) {}

  // Each seed is a node with its adjoint.
  Pullback pull_back(const std::vector<Link>& seeds, int output = kNone);

 private:
  bool needs(int parameter) const {
    if (graph_.is_derived(parameter)) return std::ranges::count(needed_, true) > 0;
    return parameter >= 0 && parameter < std::ssize(needed_) && needed_[parameter];
  }

  Graph& graph_;
  std::vector<bool> needed_;
  int turning_stage_;
};

}  // namespace batchops::derivatives
