#include "plan/derivatives/table_parts.h"

#include <algorithm>

namespace batchops::derivatives {

std::vector<TablePart> parts_of(const Table& table, int64_t wrt_count) {
  const int64_t size = table.size();
  std::vector<bool> taken(size);
  const auto height_from = [&](int64_t column, int64_t step, int most) {
    int height = 0;
    for (int64_t at = column; at < size && height < most && !taken[at]; at += step, ++height) {
      const Place place = table[at], first = table[column];
      if (place.slot == kNone || place.slot != first.slot) break;
      if (place.feature != first.feature + height) break;
    }
    return height;
  };
  std::vector<TablePart> parts;
  for (int column = 0; column < size; ++column) {
    if (taken[column]) continue;
    TablePart best{column, 1, 1, 1};
    for (const int64_t step : {int64_t{1}, wrt_count, wrt_count * wrt_count}) {
      if (step == 0 || step >= size) continue;
      TablePart part{column, int(step), 1, height_from(column, step, size)};
      if (part.height < 2) continue;
      while (part.width < step &&
             height_from(column + part.width, step, part.height) == part.height) {
        ++part.width;
      }
      if (part.width * part.height > best.width * best.height) best = part;
    }
    for (int i = 0; i < best.height; ++i) {
      std::fill_n(taken.begin() + column + i * best.step, best.width, true);
    }
    TablePart* const last = parts.empty() ? nullptr : &parts.back();
    if (best.height == 1 && last && last->height == 1 && last->column + last->width == column) {
      ++last->width;
    } else {
      parts.push_back(best);
    }
  }
  return parts;
}

}  // namespace batchops::derivatives
