#include "ops/gpu/derivatives/commands.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace batchops::gpu {

using derivatives::Instruction;
using derivatives::kNone;
using derivatives::Op;
using derivatives::Table;

namespace {

// Whether the first `period` runs of `run` columns, repeated one row further each time, give
// `rows`.
bool has_pattern(std::span<const uint32_t> rows, size_t run, size_t period) {
  for (size_t column = 0; column < rows.size(); ++column) {
    const uint32_t start = rows[column / run % period * run];
    const uint32_t row = start == kAbsent ? kAbsent : start + column % run + column / run / period;
    if (rows[column] != row) return false;
  }
  return true;
}

}  // namespace

CommandWriter::CommandWriter(const derivatives::Plan& plan, int64_t real_bytes)
    : plan_(plan), real_bytes_(real_bytes) {
  for (const int width : plan.slot_widths) rows_.push_back(rows_.back() + width);
  require(row_count() < 1 << 28,
          "want: too many derivatives at once for a GPU; choose fewer columns");
  words_.reserve(kInlineWords);
}

void CommandWriter::put_number(uint64_t value, int64_t words) {
  for (; words > 0; --words, value >>= 16) put(value & 0xFFFF);
}

void CommandWriter::put_real(double value) {
  put_number(real_bytes_ == 8 ? std::bit_cast<uint64_t>(value)
                              : std::bit_cast<uint32_t>(static_cast<float>(value)),
             real_bytes_ / 2);
}

uint32_t CommandWriter::operand(Address address, Storage storage, int64_t row_step,
                                int64_t column_step) {
  const uint32_t position = words_.size();
  put(storage, address.buffer);
  put_number(address.offset, kOffsetWords);
  put_number(row_step, kStepWords);
  put_number(column_step, kStepWords);
  return position;
}

void CommandWriter::clear_loaded_slots() { put(Command::kClear, rows_[plan_.loaded_slots] - 1); }

std::vector<uint32_t> CommandWriter::rows_of(const Table& table) const {
  std::vector<uint32_t> rows(table.size());
  std::ranges::transform(table, rows.begin(), [&](derivatives::Place place) {
    return place.slot == kNone ? kAbsent : row_of(place.slot) + place.feature;
  });
  return rows;
}

// Forward mode interleaves whole slots, and reverse mode lays them end to end. Either takes a word
// for each slot, where a table with no pattern takes one for each column.
void CommandWriter::put_table(Command command, uint32_t operand, std::span<const uint32_t> rows) {
  const size_t columns = rows.size();
  const auto first = std::ranges::find_if(rows, [](uint32_t row) { return row != kAbsent; });
  size_t run = 1, period = 1;
  if (first != rows.end()) period = std::find(first, rows.end(), *first + 1) - first;
  if (!has_pattern(rows, run, period)) {
    run = columns;
    for (size_t i = 1; i < columns; ++i) {
      if (rows[i] != (rows[i - 1] == kAbsent ? kAbsent : rows[i - 1] + 1)) run = std::gcd(run, i);
    }
    period = columns / run;
  }
  put(command, operand, columns, run, period);
  for (size_t i = 0; i < period; ++i) put(rows[i * run]);
}

// Columns that share a place, as a Hessian's two triangles do, are added in separate rounds.
void CommandWriter::load(Command command, uint32_t operand, const Table& table) {
  std::vector<uint32_t> waiting = rows_of(table);
  while (std::ranges::count(waiting, kAbsent) < std::ssize(waiting)) {
    std::vector<uint32_t> round(waiting.size(), kAbsent);
    std::vector<bool> taken(rows_[plan_.loaded_slots]);
    for (size_t column = 0; column < waiting.size(); ++column) {
      if (taken[waiting[column]]) continue;
      taken[waiting[column]] = true;
      std::swap(round[column], waiting[column]);
    }
    put_table(command, operand, round);
  }
}

void CommandWriter::store(uint32_t operand, const Table& table) {
  if (!table.empty()) put_table(Command::kStore, operand, rows_of(table));
}

void CommandWriter::erase(Command command, uint32_t operand, int64_t length) {
  put(command, operand);
  put_number(length, kStepWords);
}

void CommandWriter::elementwise(const Instruction& each) {
  if (each.op == Op::kActivate) {
    put(Command::kActivate, each.width, row_of(each.source));
    for (const int target : each.targets) put(row_of(target));
    put(each.activation.function);
    put_real(each.activation.a);
    put_real(each.activation.b);
  } else if (each.op == Op::kSum) {
    put(Command::kSum, each.width, row_of(each.targets[0]), 0);
    const size_t start = words_.size();
    for (const derivatives::Term& term : items_of(plan_.terms, each)) {
      put(term.count);
      put_real(term.scale);
      for (int i = 0; i < term.count; ++i) put(row_of(term.factors[i]));
    }
    words_[start - 1] = words_.size() - start;
  } else {
    put(Command::kGather, each.width, row_of(each.targets[0]), each.end - each.begin);
    for (const derivatives::Piece& piece : items_of(plan_.pieces, each)) {
      put(row_of(piece.source) + piece.from, piece.to, piece.length);
    }
  }
}

void CommandWriter::product(Command command, const Instruction& each,
                            std::span<const uint32_t> parameters) {
  const derivatives::Matrix& m = each.matrix;
  put(command, each.width, each.end - each.begin);
  put(each.bias == kNone ? kAbsent : parameters[each.bias], each.biased, m.row);
  put(m.parameter == derivatives::kOnes ? kAbsent : parameters[m.parameter]);
  put(m.column, m.transposed, each.depth);
  for (const derivatives::Pair& pair : items_of(plan_.pairs, each)) {
    put(row_of(pair.left), row_of(pair.gain), row_of(pair.right));
  }
}

void CommandWriter::outer(Command command, const Instruction& each, OuterTarget target) {
  put(command, each.width, each.depth, target.operand);
  put_number(target.corner, kStepWords);
  put(target.row_step, target.overwrites, each.end - each.begin);
  for (const derivatives::Pair& pair : items_of(plan_.pairs, each)) {
    put(row_of(pair.left), row_of(pair.right));
  }
}

}  // namespace batchops::gpu
