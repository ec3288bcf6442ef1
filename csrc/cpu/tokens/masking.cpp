// Draws a word for every token in vectors, and then visits only the tokens chosen.
#include <bitset>

#include "cpu/runtime.h"
#include "cpu/tokens/kernels.h"
#include "cpu/words.h"

namespace batchops::cpu {
namespace {

using Lanes = Words<kVectorBytes == 64 ? 4 : 2>;
static_assert(kGroupBlocks == 64 && kGroupBlocks % Lanes::kSize == 0);

// Most ids are turned away by their low bits, however many the set holds.
class IdSet {
 public:
  explicit IdSet(Ints ids) : sorted_(ids.begin(), ids.end()) {
    std::ranges::sort(sorted_);
    for (const int64_t id : ids) low_bits_.set(slot(id));
  }

  bool contains(int64_t id) const {
    return low_bits_[slot(id)] && std::ranges::binary_search(sorted_, id);
  }

 private:
  static constexpr size_t kSlots = 1 << 14;
  static size_t slot(int64_t id) { return static_cast<size_t>(id) % kSlots; }

  std::vector<int64_t> sorted_;
  std::bitset<kSlots> low_bits_;
};

struct Choices {
  uint32_t words[4][kGroupBlocks];
  uint64_t chosen[4] = {};  // one bit for each word

  Choices(uint64_t key, int64_t group, int64_t threshold) {
    if (threshold == 0) return;
    const Lanes highest(threshold - 1);
    for (int lane = 0; lane < kGroupBlocks; lane += Lanes::kSize) {
      const WordPair<uint32_t> first = split_words(group * kGroupBlocks + lane);
      const PhiloxBlock<Lanes> block =
          masking_block<Lanes>(key, kChoiceCounter, {Lanes::counting_from(first.low), first.high});
      for (int i = 0; i < 4; ++i) {
        block.word[i].write(words[i] + lane);
        chosen[i] |= (highest < block.word[i]) << lane;
      }
    }
    for (uint64_t& bits : chosen) bits = ~bits;
  }
};

void mask_group(const MaskingPlan plan, const MaskingBuffers buffers, const IdSet& protected_ids,
                int64_t key_number, int64_t group) {
  const uint64_t key = buffers.keys[key_number];
  const Choices choices(key, group, plan.threshold);
  for (int i = 0; i < 4; ++i) {
    const int64_t position = group * kGroupTokens + i * kGroupBlocks;
    const int64_t count = std::min<int64_t>(kGroupBlocks, plan.tokens_per_key - position);
    if (count <= 0) return;
    const int64_t first = key_number * plan.tokens_per_key + position;
    const int64_t* __restrict ids = buffers.ids + first;
    int64_t* __restrict inputs = buffers.inputs + first;
    int64_t* __restrict labels = buffers.labels + first;
    std::copy_n(ids, count, inputs);
    std::fill_n(labels, count, kIgnoredLabel);
    for_each_set_bit(choices.chosen[i] & (~uint64_t{0} >> (64 - count)), [&](int lane) {
      if (buffers.protected_mask && buffers.protected_mask[first + lane]) return;
      if (protected_ids.contains(ids[lane])) return;
      labels[lane] = ids[lane];
      inputs[lane] = disguise(ids[lane], choices.words[i][lane], plan.threshold, plan.mask_id,
                              plan.vocab_size, key, position + lane);
    });
  }
}

}  // namespace

void mask_tokens(const MaskingPlan& plan, const MaskingBuffers& buffers) {
  const IdSet protected_ids(buffers.protected_ids);
  const int64_t groups = plan.groups_per_key;
  parallel_for(plan.keys * groups, kTokensPerThread / kGroupTokens, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) mask_group(plan, buffers, protected_ids, i / groups, i % groups);
  });
}

}  // namespace batchops::cpu
