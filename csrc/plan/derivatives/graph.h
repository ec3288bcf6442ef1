// An expression graph over vectors of features. Building a node simplifies it, and equal nodes
// are built once. kNone stands for a vector of zeros, so what is known to vanish costs nothing.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

// Operands are node numbers here, where a plan has slots. They always precede their users.
struct Node {
  Op op;
  int width;
  bool loaded = false;   // filled from a tensor, not computed
  bool uniform = false;  // depends on the parameters alone
  int source = kNone;    // of kProduct, kDots and kActivate; the right side of kOuter
  int left = kNone;      // of kOuter; the gain of a kProduct, which only scheduling gives it
  Matrix matrix{};
  int bias = kNone;
  int output = kNone;
  Activation activation{};
  int order = 0;
  std::vector<Term> terms{};
  std::vector<Piece> pieces{};
  std::vector<int> rows{};
  int row_list = kNone;  // equal for equal `rows`

  // Nodes run in order of (stage, level). A derivative shares the stage of what it differentiates,
  // which brings all products with one matrix together.
  int stage = 0, level = 0;

  template <typename Visit>
  void for_each_operand(const Visit& visit) const {
    if (source != kNone) visit(source);
    if (left != kNone) visit(left);
    for (const Term& term : terms) {
      for (int i = 0; i < term.count; ++i) visit(term.factors[i]);
    }
    for (const Piece& piece : pieces) visit(piece.source);
    for (const int row : rows) visit(row);
  }
};

class Graph {
 public:
  explicit Graph(int parameter_count) : parameter_count_(parameter_count) {}

  int size() const { return nodes_.size(); }
  int last_stage() const { return last_stage_; }
  const Node& operator[](int node) const { return nodes_[node]; }

  bool is_uniform(int node) const { return node == kNone || nodes_[node].uniform; }

  // The rows of each derived matrix, which are uniform nodes.
  const std::vector<std::vector<int>>& derived() const { return derived_; }
  bool is_derived(int parameter) const { return parameter >= parameter_count_; }

  void replace(int number, Node node) { nodes_[number] = std::move(node); }

  int loaded(int width);
  int one() { return sum(0, 1, {Term{}}); }
  int basis_vector(int width, int feature) { return gather(0, width, {{one(), 0, feature, 1}}); }

  // Each of these makes a node in `stage`, or in its operands' if that is later.
  int product(int stage, int width, Matrix matrix, int source, int bias = kNone);
  int outer(int stage, Matrix matrix, int left, int right, int output);
  int activate(int stage, int width, Activation activation, int order, int source);
  int sum(int stage, int width, const std::vector<Term>& terms);
  int gather(int stage, int width, const std::vector<Piece>& pieces);

  // Each row's dot product with `source`. Uniform rows make a derived matrix, and others kDots.
  int dots(int stage, std::vector<int> rows, int source);

  // A uniform node, read from a derived matrix instead of being computed for each sample.
  int computed_once(int stage, int node);

  // Some features of `node`, computed without the others as far as possible.
  int slice(int node, int from, int length);

 private:
  using Slice = std::array<int, 3>;  // a node, its first feature and a length

  // Once the slices that it is made of exist.
  int build_slice(int node, int from, int length);
  int append(Node node, int stage);
  int intern(Node node, int stage);
  int zeros(int width) { return intern({.op = Op::kSum, .width = width}, 0); }
  int derive_matrix(const std::vector<int>& rows);

  std::deque<Node> nodes_;  // a deque keeps references valid as it grows
  std::unordered_map<std::string, int> known_;
  std::map<Slice, int> slices_;
  std::map<std::vector<int>, int> row_lists_, derived_numbers_;
  std::vector<std::vector<int>> derived_;
  int parameter_count_, last_stage_ = 0;
};

}  // namespace batchops::derivatives
