#include "plan/derivatives/calculus.h"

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

int ForwardMode::first(int number, int column) {
  if (number == kNone) return kNone;
  const Node& node = graph_[number];
  if (number == columns_[column].slot) {
    return graph_.basis_vector(node.width, columns_[column].feature);
  }
  const int64_t key = memo_key(number, column);
  if (const auto found = firsts_.find(key); found != firsts_.end()) return found->second;
  const int result = chain_rule(node, [&](int operand) { return first(operand, column); }, {});
  return firsts_[key] = result;
}

int ForwardMode::second_order_operator(std::vector<Link> pairs) {
  for (auto& [i, j] : pairs) {
    if (i > j) std::swap(i, j);
  }
  const auto [entry, is_new] = operator_numbers_.try_emplace(pairs, operators_.size());
  if (is_new) operators_.push_back(pairs);
  return entry->second;
}

std::vector<Term> ForwardMode::curvature(const Node& node, int which) {
  std::vector<Term> terms;
  for (const auto& [i, j] : operators_[which]) {
    if (node.op == Op::kActivate) {
      terms.push_back(
          {1, 3, {raise_order(graph_, node, 2), first(node.source, i), first(node.source, j)}});
    }
    for (const Term& term : node.terms) {
      for (int p = 0; p < term.count; ++p) {
        for (int q = 0; q < term.count; ++q) {
          if (p == q) continue;
          const Term half_done = with_factor(term, p, first(term.factors[p], i));
          terms.push_back(with_factor(half_done, q, first(term.factors[q], j)));
        }
      }
    }
  }
  return terms;
}

int ForwardMode::second(int number, int which) {
  if (number == kNone) return kNone;
  const int64_t key = memo_key(number, which);
  if (const auto found = seconds_.find(key); found != seconds_.end()) return found->second;
  const Node& node = graph_[number];
  const auto derive = [&](int operand) { return second(operand, which); };
  const int result = chain_rule(node, derive, curvature(node, which));
  return seconds_[key] = result;
}

int ForwardMode::second_from_adjoints(const std::map<int, int>& adjoints, int which, int stage) {
  std::map<int, std::vector<Term>> by_width;
  for (const auto& [number, adjoint] : adjoints) {
    const Node& node = graph_[number];
    for (Term term : curvature(node, which)) {
      if (term.count == 3) {
        term.factors[0] = graph_.sum(0, node.width, {{1, 2, {term.factors[0], adjoint}}});
      } else {
        term.factors[term.count++] = adjoint;
      }
      by_width[node.width].push_back(term);
    }
  }
  std::vector<Term> totals;
  for (const auto& [width, terms] : by_width) {
    totals.push_back({1, 1, {graph_.product(stage, 1, {kOnes}, graph_.sum(stage, width, terms))}});
  }
  return graph_.sum(stage, 1, totals);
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
      const Matrix transpose{m.parameter, m.column, m.row, !m.transposed};
      const int back = graph_.product(stage, graph_[node.source].width, transpose, adjoint);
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
