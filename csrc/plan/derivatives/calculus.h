// Forward- and reverse-mode differentiation of a graph. Derivatives are nodes like any other, so
// the modes compose: a backward pass is the reverse mode of a graph that holds derivatives.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "plan/derivatives/graph.h"

namespace batchops::derivatives {

// Two input columns, or a node and its adjoint.
using Link = std::pair<int, int>;

class ForwardMode {
 public:
  // `columns` holds the loaded node and the feature of each input column.
  ForwardMode(Graph& graph, Table columns) : graph_(graph), columns_(std::move(columns)) {}

  // d node / d column
  int first(int node, int column);

  // Names the operator that sums d^2 / (dx_i dx_j) over pairs of columns. One pair gives an
  // entry of the Hessian. The Laplacian is many pairs, yet travels as one vector.
  int second_order_operator(std::vector<Link> pairs);
  int second(int node, int second_order_operator);

  // The same for one scalar, given its adjoint at each node: the sum over all nodes of what each
  // adds of its own, weighted by its adjoint. No second derivative passes through a matrix.
  int second_from_adjoints(const std::map<int, int>& adjoints, int second_order_operator,
                           int stage);

 private:
  // The terms of a second derivative that are products of first derivatives.
  std::vector<Term> curvature(const Node& node, int second_order_operator);

  template <typename Derive>
  int chain_rule(const Node& node, const Derive& derive, std::vector<Term> extra_terms);

  Graph& graph_;
  Table columns_;
  std::vector<std::vector<Link>> operators_;
  std::map<std::vector<Link>, int> operator_numbers_;
  std::unordered_map<int64_t, int> firsts_, seconds_;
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
    return parameter >= 0 && parameter < std::ssize(needed_) && needed_[parameter];
  }

  Graph& graph_;
  std::vector<bool> needed_;
  int turning_stage_;
};

}  // namespace batchops::derivatives
