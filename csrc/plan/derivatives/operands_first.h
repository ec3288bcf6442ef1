// A walk of a graph that takes no stack frame for each node, since a program may be thousands of
// steps deep and a thread's stack as small as 512 KB.
#pragma once

#include <algorithm>
#include <vector>

namespace batchops::derivatives {

// Calls compute(item) for `root` and for all that it rests on, each after its operands and unless
// is_done(item). operands(item, visit) calls `visit` with each of an item's operands.
template <typename Item, typename IsDone, typename Operands, typename Compute>
void compute_operands_first(Item root, const IsDone& is_done, const Operands& operands,
                            const Compute& compute) {
  for (std::vector<Item> pending{root}; !pending.empty();) {
    const Item item = pending.back();
    const size_t before = pending.size();
    if (!is_done(item)) {
      operands(item, [&](Item operand) {
        if (!is_done(operand)) pending.push_back(operand);
      });
      if (pending.size() == before) compute(item);
    }
    if (pending.size() == before) {
      pending.pop_back();
    } else {
      std::reverse(pending.begin() + before, pending.end());  // the first operand goes first
    }
  }
}

}  // namespace batchops::derivatives
