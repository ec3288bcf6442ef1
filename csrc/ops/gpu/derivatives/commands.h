// Writes a plan as the words that gpu/derivative_params.h describes.
#pragma once

#include "gpu/derivative_params.h"
#include "plan/derivatives/plan.h"

namespace batchops::gpu {

// Where outer products go.
struct OuterTarget {
  uint32_t operand;
  int64_t corner, row_step;
  bool overwrites;
};

class CommandWriter {
 public:
  CommandWriter(const derivatives::Plan& plan, int64_t real_bytes);

  int64_t row_of(int slot) const { return slot == derivatives::kNone ? kAbsent : rows_[slot]; }
  int64_t row_count() const { return rows_.back(); }
  const std::vector<uint32_t>& words() const { return words_; }

  // All operands come before the first command.
  uint32_t operand(Address address, Storage storage, int64_t row_step, int64_t column_step);

  void clear_loaded_slots();
  void load(Command command, uint32_t operand, const derivatives::Table& table);
  void store(uint32_t operand, const derivatives::Table& table);
  void erase(Command command, uint32_t operand, int64_t length);
  void elementwise(const derivatives::Instruction& instruction);
  void product(Command command, const derivatives::Instruction& instruction,
               std::span<const uint32_t> parameters);
  void outer(Command command, const derivatives::Instruction& instruction, OuterTarget target);

 private:
  template <typename... Values>
  void put(Values... values) {
    (words_.push_back(static_cast<uint32_t>(values)), ...);
  }
  void put_number(uint64_t value, int64_t words);
  void put_real(double value);
  void put_table(Command command, uint32_t operand, std::span<const uint32_t> rows);
  std::vector<uint32_t> rows_of(const derivatives::Table& table) const;

  const derivatives::Plan& plan_;
  int64_t real_bytes_;
  std::vector<int64_t> rows_{1};  // the first of each slot, and then the end
  std::vector<uint32_t> words_{kAbsent};
};

}  // namespace batchops::gpu
