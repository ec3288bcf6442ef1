#include "plan/derivatives/graph.h"

#include <algorithm>

#include "plan/derivatives/operands_first.h"

namespace batchops::derivatives {
namespace {

constexpr int kMaxNodes = 1 << 22;

template <typename... Fields>
void append_bytes(std::string& key, Fields... fields) {
  (key.append(reinterpret_cast<const char*>(&fields), sizeof(fields)), ...);
}

std::string identity(const Node& node) {
  std::string key;
  const Matrix& m = node.matrix;
  append_bytes(key, node.op, node.width, node.source, node.row_list);
  if (node.op == Op::kProduct) {
    append_bytes(key, m.parameter, m.row, m.column, m.transposed, m.output, node.bias);
  } else if (node.op == Op::kActivate) {
    append_bytes(key, node.activation.function, node.activation.a, node.activation.b, node.order);
  }
  for (const Term& term : node.terms) append_bytes(key, term.scale, term.count, term.factors);
  for (const Piece& piece : node.pieces) append_bytes(key, piece);
  return key;
}

// What `pieces` put in [from, from + length), moved so that this range starts at `to`.
std::vector<Piece> clip(const std::vector<Piece>& pieces, int from, int length, int to) {
  std::vector<Piece> clipped;
  for (const Piece& piece : pieces) {
    const int begin = std::max(piece.to, from);
    const int end = std::min(piece.to + piece.length, from + length);
    if (begin >= end) continue;
    clipped.push_back(
        {piece.source, piece.from + begin - piece.to, to + begin - from, end - begin});
  }
  return clipped;
}

}  // namespace

int Graph::append(Node node, int stage) {
  require(size() < kMaxNodes, "want: too many derivatives at once; choose fewer columns");
  node.for_each_operand([&](int operand) { stage = std::max(stage, nodes_[operand].stage); });
  node.for_each_operand([&](int operand) {
    if (nodes_[operand].stage != stage) return;
    node.level = std::max(node.level, nodes_[operand].level + 1);
  });
  node.uniform = !node.loaded && !is_derived(node.matrix.parameter) && node.matrix.output == kNone;
  node.for_each_operand([&](int operand) { node.uniform &= nodes_[operand].uniform; });
  node.stage = stage;
  last_stage_ = std::max(last_stage_, stage);
  nodes_.push_back(std::move(node));
  return size() - 1;
}

int Graph::intern(Node node, int stage) {
  if (node.width == 0) return kNone;
  const auto [entry, is_new] = known_.try_emplace(identity(node), size());
  return is_new ? append(std::move(node), stage) : entry->second;
}

int Graph::loaded(int width) {
  return width == 0 ? kNone : append({.op = Op::kGather, .width = width, .loaded = true}, 0);
}

int Graph::product(int stage, int width, Matrix matrix, int source, int bias) {
  if (source == kNone) {
    return bias == kNone ? kNone : product(stage, width, {bias, matrix.row}, one());
  }
  // A source that is mostly zeros, such as a basis vector, needs only some of the columns.
  if (const std::vector<Piece>& pieces = nodes_[source].pieces;
      pieces.size() == 1 && pieces[0].length == nodes_[pieces[0].source].width) {
    matrix.column += pieces[0].to;
    source = pieces[0].source;
  }
  return intern(
      {.op = Op::kProduct, .width = width, .source = source, .matrix = matrix, .bias = bias},
      stage);
}

int Graph::outer(int stage, Matrix matrix, int left, int right, int output) {
  if (matrix.transposed) {
    std::swap(left, right);
    matrix = matrix.transpose();
  }
  return append({.op = Op::kOuter,
                 .width = nodes_[left].width,
                 .source = right,
                 .left = left,
                 .matrix = matrix,
                 .output = output},
                stage);
}

int Graph::activate(int stage, int width, Activation activation, int order, int source) {
  if (order >= 2 && is_piecewise_linear(activation.function)) return kNone;
  if (source == kNone) source = zeros(width);
  return intern({.op = Op::kActivate,
                 .width = width,
                 .source = source,
                 .activation = activation,
                 .order = order},
                stage);
}

int Graph::sum(int stage, int width, const std::vector<Term>& terms) {
  std::vector<Term> kept;
  std::map<std::array<int, 3>, size_t> position;
  for (const Term& term : terms) {
    std::array<int, 3> factors{kNone, kNone, kNone};
    const auto end = std::copy_n(term.factors.begin(), term.count, factors.begin());
    if (std::find(factors.begin(), end, kNone) != end) continue;
    // Only the key is sorted. A term keeps its order, in which an activation's derivative comes
    // first: where that is zero, the product stays zero however large the other factors are.
    std::ranges::sort(factors);
    const auto [entry, is_new] = position.try_emplace(factors, kept.size());
    if (is_new) {
      kept.push_back(term);
    } else {
      kept[entry->second].scale += term.scale;
    }
  }
  if (kept.empty()) return kNone;
  if (kept.size() == 1 && kept[0].count == 1 && kept[0].scale == 1) return kept[0].factors[0];
  return intern({.op = Op::kSum, .width = width, .terms = std::move(kept)}, stage);
}

int Graph::gather(int stage, int width, const std::vector<Piece>& pieces) {
  std::vector<Piece> kept;
  for (Piece piece : pieces) {
    if (piece.source == kNone) continue;
    if (const Node& inner = nodes_[piece.source]; !inner.pieces.empty()) {
      const std::vector<Piece> through = clip(inner.pieces, piece.from, piece.length, piece.to);
      if (through.empty()) continue;
      if (through.size() == 1) piece = through[0];
    }
    kept.push_back(piece);
  }
  if (kept.empty()) return kNone;
  if (kept.size() == 1 && kept[0].length == width && nodes_[kept[0].source].width == width) {
    return kept[0].source;
  }
  return intern({.op = Op::kGather, .width = width, .pieces = std::move(kept)}, stage);
}

int Graph::derive_matrix(const std::vector<int>& rows) {
  const auto [entry, is_new] = derived_numbers_.try_emplace(rows, derived_.size());
  if (is_new) derived_.push_back(rows);
  return parameter_count_ + entry->second;
}

int Graph::dots(int stage, std::vector<int> rows, int source) {
  const int width = rows.size();
  if (source == kNone || std::ranges::count(rows, kNone) == width) return kNone;
  for (int& row : rows) row = row == kNone ? zeros(nodes_[source].width) : row;
  if (std::ranges::all_of(rows, [&](int row) { return is_uniform(row); })) {
    return product(stage, width, {derive_matrix(rows)}, source);
  }
  const int list = row_lists_.try_emplace(rows, row_lists_.size()).first->second;
  return intern({.op = Op::kDots,
                 .width = width,
                 .source = source,
                 .rows = std::move(rows),
                 .row_list = list},
                stage);
}

int Graph::computed_once(int stage, int node) {
  if (node == kNone) return kNone;
  return product(stage, nodes_[node].width, {derive_matrix({node}), 0, 0, true}, one());
}

int Graph::slice(int whole, int from, int length) {
  const auto is_whole = [&](Slice part) {
    return part[0] == kNone || part[2] == nodes_[part[0]].width;
  };
  const Slice root{whole, from, length};
  if (is_whole(root)) return whole;
  const auto operands = [&](Slice part, const auto& visit) {
    const Node& node = nodes_[part[0]];
    if (node.op == Op::kActivate || node.op == Op::kSum)
      node.for_each_operand([&](int operand) { visit({operand, part[1], part[2]}); });
    for (const Piece& piece : clip(node.pieces, part[1], part[2], 0))
      visit({piece.source, piece.from, piece.length});
  };
  compute_operands_first(
      root, [&](Slice part) { return is_whole(part) || slices_.contains(part); }, operands,
      [&](Slice part) { slices_.emplace(part, build_slice(part[0], part[1], part[2])); });
  return slices_.at(root);
}

int Graph::build_slice(int whole, int from, int length) {
  Node node = nodes_[whole];
  int part;
  if (node.loaded) {
    part = gather(node.stage, length, {{whole, from, 0, length}});
  } else if (node.op == Op::kProduct) {
    node.matrix.row += from;
    part = product(node.stage, length, node.matrix, node.source, node.bias);
  } else if (node.op == Op::kActivate) {
    part =
        activate(node.stage, length, node.activation, node.order, slice(node.source, from, length));
  } else if (node.op == Op::kSum) {
    for (Term& term : node.terms) {
      for (int i = 0; i < term.count; ++i) term.factors[i] = slice(term.factors[i], from, length);
    }
    part = sum(node.stage, length, node.terms);
  } else {
    std::vector<Piece> pieces = clip(node.pieces, from, length, 0);
    for (Piece& piece : pieces) {
      piece = {slice(piece.source, piece.from, piece.length), 0, piece.to, piece.length};
    }
    part = gather(node.stage, length, pieces);
  }
  return part;
}

}  // namespace batchops::derivatives
