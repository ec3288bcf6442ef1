#include "plan/derivatives/calculus.h"

#include "plan/derivatives/operands_first.h"

namespace batchops::derivatives {
namespace {

int64_t memo_key(int node, int direction) { return int64_t{node} << 32 | direction; }

// The activation of `node`, differentiated `times` more.
int raise_order(Graph& graph, const Node& node, int times) {
  return graph.activate(node.stage, node.width, node.activation, node.order + times, node.source);
}

Term with_factor(Term term, int position, int factor) {
  term.factors[position] = factor;
  return term;
}

}  // namespace

// The part of a derivative that is linear in the operands' derivatives, plus `terms`.
template <typename Derive>
int ForwardMode::chain_rule(const Node& node, const Derive& derive, std::vector<Term> terms) {
  if (node.op == Op::kProduct) {
    return graph_.product(node.stage, node.width, node.matrix, derive(node.source));
  }
  if (node.op == Op::kGather) {
    std::vector<Piece> pieces = node.pieces;
    for (Piece& piece : pieces) piece.source = derive(piece.source);
    return graph_.gather(node.stage, node.width, pieces);
  }
  if (node.op == Op::kActivate) {
    terms.push_back({1, 2, {raise_order(graph_, node, 1), derive(node.source)}});
  }
  for (const Term& term : node.terms) {
    for (int i = 0; i < term.count; ++i) {
      terms.push_back(with_factor(term, i, derive(term.factors[i])));
    }
  }
  return graph_.sum(node.stage, node.width, terms);
}

template <typename Derive>
int ForwardMode::memoized(Memo& memo, int root, int direction, const Derive& derive) {
  if (root == kNone) return kNone;
  if (const auto found = memo.find(memo_key(root, direction)); found != memo.end())
    return found->second;
  compute_operands_first(
      root, [&](int number) { return memo.contains(memo_key(number, direction)); },
      [&](int number, const auto& visit) { graph_[number].for_each_operand(visit); },
      [&](int number) { memo.emplace(memo_key(number, direction), derive(number)); });
  return memo.at(memo_key(root, direction));
}

int ForwardMode::first(int root, int column) {
  return memoized(firsts_, root, column, [&](int number) {
    const Node& node = graph_[number];
    if (number == columns_[column].slot)
      return graph_.basis_vector(node.width, columns_[column].feature);
    return chain_rule(node, [&](int operand) { return first(operand, column); }, {});
  });
}

int ForwardMode::second_order_operator(std::vector<Link> pairs) {
  for (auto& [i, j] : pairs) {
    if (i > j) std::swap(i, j);
  }
  const auto [entry, is_new] = operator_numbers_.try_emplace(pairs, operators_.size());
  if (is_new) operators_.push_back(pairs);
  return entry->second;
}

bool ForwardMode::has_uniform_tangents(int node, const std::vector<int>& columns) {
  return std::ranges::all_of(columns, [&](int i) { return graph_.is_uniform(first(node, i)); });
}

std::vector<Bend> ForwardMode::bends(int number) {
  const Node& node = graph_[number];
  std::vector<Bend> found;
  if (node.op == Op::kActivate) {
    const int curvature = raise_order(graph_, node, 2);
    if (curvature != kNone)
      found.push_back({number, {1, 1, {curvature}}, node.source, node.source});
  }
  for (const Term& term : node.terms) {
    if (term.count != 2) continue;  // a model multiplies no more at once
    found.push_back({number, {term.scale}, term.factors[0], term.factors[1]});
    found.push_back({number, {term.scale}, term.factors[1], term.factors[0]});
  }
  return found;
}

int ForwardMode::tangent_products(const Bend& bend, int which, int stage) {
  std::vector<Term> terms;
  for (const auto& [i, j] : operators_[which]) {
    terms.push_back({1, 2, {first(bend.left, i), first(bend.right, j)}});
  }
  return graph_.sum(stage, graph_[bend.node].width, terms);
}

std::vector<Term> ForwardMode::curvature(int number, int which) {
  const int stage = graph_[number].stage;
  std::vector<Term> terms;
  for (const Bend& bend : bends(number)) {
    if (processor_ == Processor::kCpu && operators_[which].size() >= kFewestTermsComputedOnce) {
      if (const int products = tangent_products(bend, which, stage); graph_.is_uniform(products)) {
        terms.push_back(bend.times({graph_.computed_once(stage, products)}));
        continue;
      }
    }
    for (const auto& [i, j] : operators_[which]) {
      terms.push_back(bend.times({first(bend.left, i), first(bend.right, j)}));
    }
  }
  return terms;
}

int ForwardMode::second(int root, int which) {
  return memoized(seconds_, root, which, [&](int number) {
    const auto derive = [&](int operand) { return second(operand, which); };
    return chain_rule(graph_[number], derive, curvature(number, which));
  });
}

Pullback ReverseMode::pull_back(const std::vector<Link>& seeds, int output) {
  std::map<int, std::vector<Term>> pending;
  for (const auto& [node, adjoint] : seeds) {
    if (node != kNone) pending[node].push_back({1, 1, {adjoint}});
  }
  Pullback result;
  while (!pending.empty()) {
    // The latest node has heard from all its users.
    const auto entry = pending.extract(std::prev(pending.end()));
    const Node& node = graph_[entry.key()];
    // Each stage is mirrored as two: one sums the adjoints, and the next passes them on.
    const int stage = turning_stage_ + 2 * (turning_stage_ - node.stage);
    const int adjoint = graph_.sum(stage - 1, node.width, entry.mapped());
    if (adjoint == kNone) continue;

    result.adjoints[entry.key()] = adjoint;
    if (node.op == Op::kProduct) {
      const Matrix& m = node.matrix;
      if (needs(m.parameter)) {
        result.outers.push_back(graph_.outer(stage, m, adjoint, node.source, output));
      }
      if (needs(node.bias)) {
        result.outers.push_back(
            graph_.outer(stage, {node.bias, m.row}, adjoint, graph_.one(), output));
      }
      const int back = graph_.product(stage, graph_[node.source].width, m.transpose(), adjoint);
      pending[node.source].push_back({1, 1, {back}});
    } else if (node.op == Op::kActivate) {
      pending[node.source].push_back({1, 2, {raise_order(graph_, node, 1), adjoint}});
    }
    for (const Term& term : node.terms) {
      for (int i = 0; i < term.count; ++i) {
        pending[term.factors[i]].push_back(with_factor(term, i, adjoint));
      }
    }
    std::map<int, std::vector<Piece>> scattered;
    for (const Piece& piece : node.pieces) {
      scattered[piece.source].push_back({adjoint, piece.to, piece.from, piece.length});
    }
    for (const auto& [source, pieces] : scattered) {
      pending[source].push_back({1, 1, {graph_.gather(stage, graph_[source].width, pieces)}});
    }
  }
  return result;
}

}  // namespace batchops::derivatives
