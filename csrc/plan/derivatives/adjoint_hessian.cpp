#include "plan/derivatives/adjoint_hessian.h"

#include <algorithm>
#include <set>

namespace batchops::derivatives {
namespace {

// Entries that are found together, as the features of one node.
struct Block {
  int shared = kNone;  // a column that is the first of each entry's one pair
  std::vector<int> operators;
};

class AdjointHessian {
 public:
  AdjointHessian(Graph& graph, ForwardMode& forward,
                 const std::vector<std::map<int, int>>& adjoints,
                 const std::vector<std::vector<Link>>& entries)
      : graph_(graph), forward_(forward), adjoints_(adjoints) {
    for (const auto& pairs : entries) {
      operators_.push_back(forward.second_order_operator(pairs));
      for (const auto& [i, j] : pairs) columns_.insert({i, j});
    }
  }

  Table build(Blocked blocked) {
    std::set<int> reached;
    for (const auto& adjoints : adjoints_) {
      for (const auto& [node, adjoint] : adjoints) reached.insert(node);
    }
    std::vector<Bend> in_blocks, by_entry;
    for (const int node : reached) {
      for (const Bend& bend : forward_.bends(node)) {
        const bool whole =
            blocked == Blocked::kAll || (blocked == Blocked::kUniform && is_uniform(bend));
        (whole ? in_blocks : by_entry).push_back(bend);
      }
    }
    form_blocks(!in_blocks.empty());
    totals_.assign(adjoints_.size(), std::vector<int>(blocks_.size(), kNone));
    for (const Bend& bend : in_blocks) add_in_blocks(bend);
    for (size_t output = 0; output < adjoints_.size() && !by_entry.empty(); ++output) {
      add_by_entry(by_entry, output);
    }
    Table table;
    for (const std::vector<int>& totals : totals_) {
      for (const int which : operators_) {
        table.push_back({totals[places_[which].slot], places_[which].feature});
      }
    }
    return table;
  }

 private:
  bool is_uniform(const Bend& bend) {
    return forward_.has_uniform_tangents(bend.left, {columns_.begin(), columns_.end()}) &&
           forward_.has_uniform_tangents(bend.right, {columns_.begin(), columns_.end()});
  }

  // Each dot product needs one elementwise product first: of its two tangents, which the outputs
  // share, or of a tangent and an adjoint, which a row of the Hessian shares.
  void form_blocks(bool several_entries) {
    const std::vector<int> columns(columns_.begin(), columns_.end());
    const std::set<int> distinct(operators_.begin(), operators_.end());
    const size_t count = columns.size();
    const auto append = [&](int which) {
      places_[which] = {int(blocks_.size()) - 1, int(blocks_.back().operators.size())};
      blocks_.back().operators.push_back(which);
    };
    if (several_entries && distinct.size() > count * adjoints_.size()) {
      const size_t side = count < 48 ? 8 : 16;
      for (size_t begin = 0, end; begin < count; begin = end) {
        end = std::min(begin + side, count);
        for (size_t i = 0; i < end; ++i) {
          blocks_.push_back({columns[i], {}});
          // Entries below the diagonal are found only so that the rows stay alike.
          for (size_t j = begin; j < end; ++j) {
            const int which = forward_.second_order_operator({{columns[i], columns[j]}});
            j < i ? blocks_.back().operators.push_back(which) : append(which);
          }
        }
      }
      return;
    }
    const size_t most = several_entries ? 32 : 1;
    for (const int which : distinct) {
      if (blocks_.empty() || blocks_.back().operators.size() == most) blocks_.emplace_back();
      append(which);
    }
  }

  // `bend`'s own factor times the output's adjoint.
  int weight(const Bend& bend, size_t output, int stage) {
    const auto found = adjoints_[output].find(bend.node);
    if (found == adjoints_[output].end()) return kNone;
    return graph_.sum(stage, graph_[bend.node].width, {bend.times({found->second})});
  }

  std::vector<int> rows_of(const Bend& bend, const Block& block, int stage) {
    std::vector<int> rows;
    for (const int which : block.operators) {
      if (block.shared == kNone) {
        rows.push_back(forward_.tangent_products(bend, which, stage));
      } else {
        const auto [i, j] = forward_.pairs_of(which)[0];
        rows.push_back(forward_.first(bend.right, i == block.shared ? j : i));
      }
    }
    return rows;
  }

  void add(size_t output, size_t block, int part) {
    if (part == kNone) return;
    int& total = totals_[output][block];
    total = graph_.sum(0, graph_[part].width, {{1, 1, {total}}, {1, 1, {part}}});
  }

  // Each stage holds the dot products that share operands, and frees those when it ends.
  void add_in_blocks(const Bend& bend) {
    const int width = graph_[bend.node].width, first_stage = graph_.last_stage() + 1;
    for (size_t output = 0; output < adjoints_.size(); ++output) {
      const bool by_rows = blocks_[0].shared != kNone;
      const int weighted = weight(bend, output, first_stage + (by_rows ? output : 0));
      for (size_t i = 0; i < blocks_.size() && weighted != kNone; ++i) {
        const int stage = first_stage + (by_rows ? output : 1 + i);
        const int source =
            by_rows ? graph_.sum(stage, width,
                                 {{1, 2, {weighted, forward_.first(bend.left, blocks_[i].shared)}}})
                    : weighted;
        add(output, i, graph_.dots(stage, rows_of(bend, blocks_[i], stage), source));
      }
    }
  }

  void add_by_entry(const std::vector<Bend>& bends, size_t output) {
    // A few entries a stage keep the products efficient and the live slots few.
    constexpr int kEntriesPerStage = 6;
    const int first_stage = graph_.last_stage() + 1;
    int done = 0;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const std::vector<int>& operators = blocks_[i].operators;
      std::vector<Piece> pieces;
      for (int at = 0; at < std::ssize(operators); ++at) {
        const int stage = first_stage + done++ / kEntriesPerStage;
        pieces.push_back({one_entry(bends, output, operators[at], stage), 0, at, 1});
      }
      add(output, i, graph_.gather(0, operators.size(), pieces));
    }
  }

  int one_entry(const std::vector<Bend>& bends, size_t output, int which, int stage) {
    std::map<int, std::vector<Term>> by_width;
    for (const Bend& bend : bends) {
      for (const auto& [i, j] : forward_.pairs_of(which)) {
        const int left = forward_.first(bend.left, i), right = forward_.first(bend.right, j);
        by_width[graph_[bend.node].width].push_back({1, 3, {weight(bend, output, 0), left, right}});
      }
    }
    std::vector<Term> totals;
    for (const auto& [width, terms] : by_width) {
      totals.push_back(
          {1, 1, {graph_.product(stage, 1, {kOnes}, graph_.sum(stage, width, terms))}});
    }
    return graph_.sum(stage, 1, totals);
  }

  Graph& graph_;
  ForwardMode& forward_;
  const std::vector<std::map<int, int>>& adjoints_;
  std::vector<int> operators_;  // of each entry
  std::set<int> columns_;
  std::vector<Block> blocks_;
  std::map<int, Place> places_;           // of each operator: its block, and its position there
  std::vector<std::vector<int>> totals_;  // by output and block
};

}  // namespace

Table second_from_adjoints(Graph& graph, ForwardMode& forward,
                           const std::vector<std::map<int, int>>& adjoints,
                           const std::vector<std::vector<Link>>& entries, Blocked blocked) {
  return AdjointHessian(graph, forward, adjoints, entries).build(blocked);
}

}  // namespace batchops::derivatives
