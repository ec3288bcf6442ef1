#include "plan/derivatives/schedule.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace batchops::derivatives {
namespace {

class Scheduler {
 public:
  explicit Scheduler(Graph& graph)
      : graph_(graph), uses_(graph.size()), slots_(graph.size(), kNone) {}

  Plan run(std::vector<Table> loads, std::vector<Table> stores, const std::vector<int>& outers) {
    for (const int outer : outers) ++uses_[outer];
    for (const Table& table : stores) {
      for (const Place& place : table) {
        if (place.slot != kNone) uses_[place.slot] = 1;
      }
    }
    std::vector<int> order;
    for (int node = graph_.size() - 1; node >= 0; --node) {
      if (uses_[node] == 0) continue;
      graph_[node].for_each_operand([&](int operand) { ++uses_[operand]; });
      if (graph_[node].loaded) {
        allocate(node);
      } else {
        order.push_back(node);
      }
    }
    plan_.loaded_slots = plan_.slot_widths.size();
    for (const int node : order) absorb_product(node);
    std::erase_if(order, [&](int node) { return uses_[node] == 0; });

    std::ranges::sort(
        order, {}, [&](int node) { return std::tuple(group_key(node), -graph_[node].bias, node); });
    for (auto begin = order.begin(), end = begin; begin != order.end(); begin = end) {
      end = std::find_if(begin + 1, order.end(), [&](int node) { return !joins(*begin, node); });
      emit({begin, end});
    }
    plan_.loads = in_slots(std::move(loads));
    plan_.stores = in_slots(std::move(stores));
    return std::move(plan_);
  }

 private:
  // Turns gain * product into one node where nothing else reads the product. This is how a
  // Jacobian passes an activation, and it saves a trip through memory.
  void absorb_product(int number) {
    const Node& sum = graph_[number];
    if (sum.terms.size() != 1 || sum.terms[0].count != 2 || sum.terms[0].scale != 1) return;
    const int gain = sum.terms[0].factors[0], product = sum.terms[0].factors[1];
    Node fused = graph_[product];
    if (fused.op != Op::kProduct || uses_[product] != 1) return;
    if (fused.bias != kNone || fused.left != kNone) return;
    fused.left = gain;
    fused.stage = sum.stage;
    fused.level = sum.level;
    graph_.replace(number, std::move(fused));
    uses_[product] = 0;
  }

  // Nodes with equal keys can be one instruction.
  std::array<int64_t, 11> group_key(int number) const {
    const Node& node = graph_[number];
    const Matrix& m = node.matrix;
    const Activation& f = node.activation;
    // Outer products go first, so that the products beside them are the last to use their operands.
    const int rank = node.op == Op::kOuter ? -1 : int(node.op);
    if (m.parameter != kNone) {
      return {node.stage,
              node.level,
              rank,
              m.parameter,
              m.row,
              m.column,
              m.transposed,
              node.width,
              graph_[node.source].width,
              std::max(node.output, m.output),
              node.left != kNone};
    }
    if (node.op == Op::kDots) return {node.stage, node.level, rank, node.row_list};
    if (node.op != Op::kActivate) return {node.stage, node.level, rank, number};
    return {node.stage,
            node.level,
            rank,
            node.source,
            int(f.function),
            std::bit_cast<int64_t>(f.a),
            std::bit_cast<int64_t>(f.b)};
  }

  bool joins(int leader, int node) const {
    const int bias = graph_[node].bias;
    return group_key(leader) == group_key(node) && (bias == kNone || bias == graph_[leader].bias);
  }

  void allocate(int node) {
    std::vector<int>& spare = spare_slots_[graph_[node].width];
    if (spare.empty()) {
      spare.push_back(plan_.slot_widths.size());
      plan_.slot_widths.push_back(graph_[node].width);
    }
    slots_[node] = spare.back();
    spare.pop_back();
  }

  void release_operands(std::span<const int> group) {
    for (const int node : group) {
      graph_[node].for_each_operand([&](int operand) {
        if (--uses_[operand] == 0) spare_slots_[graph_[operand].width].push_back(slots_[operand]);
      });
    }
  }

  void emit(std::span<const int> group) {
    const Node& leader = graph_[group[0]];
    const bool in_place = leader.op == Op::kSum || leader.op == Op::kActivate;
    if (in_place) release_operands(group);
    if (leader.op != Op::kOuter) {
      for (const int node : group) allocate(node);
    }
    if (!in_place) release_operands(group);

    Instruction instruction{.op = leader.op, .width = leader.width};
    const auto append = [&](auto& list, const auto& items, const auto& convert) {
      instruction.begin = list.size();
      for (const auto& item : items) list.push_back(convert(item));
      instruction.end = list.size();
    };
    switch (leader.op) {
      case Op::kDots:
        instruction.source = plan_.rows.size();
        for (const int row : leader.rows) plan_.rows.push_back(slots_[row]);
        [[fallthrough]];
      case Op::kProduct:
      case Op::kOuter:
        instruction.depth = graph_[leader.source].width;
        instruction.matrix = leader.matrix;
        instruction.bias = leader.bias;
        instruction.output = leader.output;
        append(plan_.pairs, group, [&](int number) {
          const Node& node = graph_[number];
          instruction.biased += node.bias != kNone;
          const int left = node.left == kNone ? kNone : slots_[node.left];
          if (node.op == Op::kOuter) return Pair{left, slots_[node.source]};
          return Pair{slots_[number], slots_[node.source], left};
        });
        break;
      case Op::kActivate:
        instruction.source = slots_[leader.source];
        instruction.activation = leader.activation;
        for (const int node : group) instruction.targets.at(graph_[node].order) = slots_[node];
        break;
      case Op::kSum:
        instruction.targets[0] = slots_[group[0]];
        append(plan_.terms, leader.terms, [&](Term term) {
          for (int i = 0; i < term.count; ++i) term.factors[i] = slots_[term.factors[i]];
          return term;
        });
        break;
      case Op::kGather:
        instruction.targets[0] = slots_[group[0]];
        append(plan_.pieces, leader.pieces, [&](Piece piece) {
          piece.source = slots_[piece.source];
          return piece;
        });
    }
    plan_.instructions.push_back(instruction);
  }

  std::vector<Table> in_slots(std::vector<Table> tables) const {
    for (Table& table : tables) {
      for (Place& place : table) {
        if (place.slot != kNone) place.slot = slots_[place.slot];
      }
    }
    return tables;
  }

  Graph& graph_;
  std::vector<int> uses_, slots_;
  std::map<int, std::vector<int>> spare_slots_;  // by width
  Plan plan_;
};

}  // namespace

Plan schedule(Graph& graph, std::vector<Table> loads, std::vector<Table> stores,
              const std::vector<int>& outers) {
  return Scheduler(graph).run(std::move(loads), std::move(stores), outers);
}

}  // namespace batchops::derivatives
