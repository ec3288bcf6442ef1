#include "cpu/permutations/fingerprint.h"

#include <atomic>
#include <memory>
#include <random>

#include "core/philox.h"

namespace batchops::cpu {
namespace {

using Block = PhiloxBlock<uint32_t>;

// It takes no lock, which a fork could leave held. Of threads that race, the first one's is kept.
template <int64_t Bytes>
const uint8_t* random_string() {
  static std::atomic<Block*> kept = nullptr;
  if (!kept.load()) {
    constexpr uint32_t kBlocks = Bytes / sizeof(Block) + 1;  // the last window reads past the end
    std::random_device entropy;
    const WordPair<uint32_t> key{entropy(), entropy()};
    std::unique_ptr<Block[]> blocks(new Block[kBlocks]);
    for (uint32_t i = 0; i < kBlocks; ++i) blocks[i] = philox<uint32_t>(key, {{i, 0, 0, 0}});
    Block* none = nullptr;
    if (kept.compare_exchange_strong(none, blocks.get())) blocks.release();
  }
  return reinterpret_cast<const uint8_t*>(kept.load());
}

}  // namespace

template <int Unit>
Windows<Unit>::Windows() : string(random_string<kLongestRow * Unit / 8>()) {}

// Unit j of the result is the XOR of units j to j + n - 1 of the string.
template <int Unit>
uint64_t Windows<Unit>::of_range(int64_t n) const {
  const int64_t words = n * Unit / 64, last_bits = n * Unit % 64;
  uint64_t sum = load<uint64_t>(string + 8 * words) & ((uint64_t{1} << last_bits) - 1);
  for (int64_t i = 0; i < words; ++i) sum ^= load<uint64_t>(string + 8 * i);
  for (int half = 32; half >= Unit; half /= 2) sum ^= sum >> half;

  const uint64_t changes = (*this)(0) ^ (*this)(n);  // as the n units slide along
  uint64_t result = 0;
  for (int shift = 0; shift < kBits; shift += Unit) {
    result |= (sum & ((1 << Unit) - 1)) << shift;
    sum ^= changes >> shift;
  }
  return result;
}

template struct Windows<1>;
template struct Windows<8>;

}  // namespace batchops::cpu
