// The commands that multiply: by a layer's weights, and into a weight's gradient.
//
// A thread keeps a 4 x 4 block of sums in registers. Its four rows lie a quarter of the matrix
// apart, so that neighbouring threads touch neighbouring quads and share no bank.
#pragma once

#include "gpu/tile.h"

namespace batchops {
namespace gpu {

// The part of a product that is staged at one time.
struct Panel {
  uint32_t row, rows, quads;  // lane i of quad q holds row `row + q + i * quads`
  uint32_t column, columns;
  bool is_last;  // of its rows
};

struct ProductPairs {
  uint32_t position, count;
  uint32_t biased, first_bias;
};

// `storage` is that of `weights`, and a constant where the loads should all be in flight at once.
// Absent weights are all ones.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void stage_panel(BATCHOPS_IN(Tile) tile, BATCHOPS_IN(Operand) weights, Storage storage,
                              int64_t corner, BATCHOPS_IN(Panel) panel) {
  // Threads run along whichever dim is dense in memory.
  const bool along_rows = weights.row_step < weights.column_step;
  const uint32_t side = along_rows ? panel.quads : panel.columns;
  GPU_UNROLL_BY_4
  for (uint32_t item = tile.index; item < panel.quads * panel.columns; item += kTileThreads) {
    const uint32_t quad = along_rows ? item % side : item / side;
    const uint32_t column = along_rows ? item / side : item % side;
    const int64_t top = corner + (panel.column + column) * weights.column_step;
    T values[kLanes];
    GPU_FOR_LANES(i) {
      const uint32_t row = panel.row + lesser(quad + i * panel.quads, panel.rows - 1);
      values[i] = weights.is_absent
                      ? T(1)
                      : read_real<T>(weights.data, top + row * weights.row_step, storage);
    }
    write_quad(tile.panel + (column * kPanelPitch + quad), values);
  }
}

// Each thread takes `Rows` rows of one quad of samples of one pair.
template <int Rows, typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void multiply_panel(BATCHOPS_IN(Tile) tile, BATCHOPS_IN(Panel) panel,
                                 BATCHOPS_IN(ProductPairs) pairs, BATCHOPS_IN(Operand) bias) {
  const uint32_t groups = panel.quads * (kLanes / Rows);
  const uint32_t items = groups * pairs.count << tile.quad_shift;
  for (uint32_t item = tile.index; item < items; item += kTileThreads) {
    const uint32_t first_lane = item % groups * Rows % kLanes,
                   group = item % groups * Rows / kLanes;
    const uint32_t pair = item / groups >> tile.quad_shift, quad = quad_of(tile, item / groups);
    const uint32_t target = word_at(tile, pairs.position + 3 * pair) + panel.row;
    const uint32_t gain = word_at(tile, pairs.position + 3 * pair + 1);
    const uint32_t source = word_at(tile, pairs.position + 3 * pair + 2) + panel.column;

    uint32_t rows[Rows];
    T biases[Rows], sums[Rows][kLanes] = {};
    GPU_UNROLL
    for (int i = 0; i < Rows; ++i) {
      rows[i] = group + (first_lane + i) * panel.quads;
      const bool is_biased = panel.is_last && pair < pairs.biased && rows[i] < panel.rows;
      biases[i] = is_biased ? read_entry<T>(bias, pairs.first_bias + panel.row + rows[i], 0) : T(0);
    }
    GPU_UNROLL_BY_4
    for (uint32_t k = 0; k < panel.columns; ++k) {
      T x[kLanes];
      read_quad(quad_at(tile, source, quad) + k * tile.row_step, x);
      GPU_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const T weight = (tile.panel + group + k * kPanelPitch)->lane[Rows == 1 ? first_lane : i];
        GPU_FOR_LANES(j) sums[i][j] += weight * x[j];
      }
    }
    GPU_UNROLL
    for (int i = 0; i < Rows; ++i) {
      if (rows[i] >= panel.rows) continue;
      const typename Tile::Quads result = quad_at(tile, target + rows[i], quad);
      if (panel.column > 0) {
        GPU_FOR_LANES(j) sums[i][j] += result->lane[j];
      }
      GPU_FOR_LANES(j) sums[i][j] += biases[i];
      if (panel.is_last && gain != kAbsent) {
        scale_by_quad(quad_at(tile, gain + panel.row + rows[i], quad), sums[i]);
      }
      write_quad(result, sums[i]);
    }
  }
}

template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void finish_product(BATCHOPS_IN(Tile) tile, uint32_t width,
                                 BATCHOPS_IN(ProductPairs) pairs, BATCHOPS_IN(Operand) bias) {
  for (uint32_t pair = 0; pair < pairs.count; ++pair) {
    const uint32_t target = word_at(tile, pairs.position + 3 * pair);
    const uint32_t gain = word_at(tile, pairs.position + 3 * pair + 1);
    if (pair >= pairs.biased && gain == kAbsent) return;
    for (uint32_t item = tile.index; item < width << tile.quad_shift; item += kTileThreads) {
      const uint32_t row = item >> tile.quad_shift, quad = quad_of(tile, item);
      const T shift = pair < pairs.biased ? read_entry<T>(bias, pairs.first_bias + row, 0) : T(0);
      T values[kLanes];
      read_quad(quad_at(tile, target + row, quad), values);
      GPU_FOR_LANES(i) values[i] += shift;
      if (gain != kAbsent) scale_by_quad(quad_at(tile, gain + row, quad), values);
      write_quad(quad_at(tile, target + row, quad), values);
    }
  }
}

template <typename Tile>
GPU_FUNCTION void product(BATCHOPS_IN(Tile) tile, Cursor cursor, Command command) {
  const uint32_t width = next_word(tile, cursor), count = next_word(tile, cursor);
  const Operand bias = next_operand(tile, cursor);
  const uint32_t biased = next_word(tile, cursor), first_row = next_word(tile, cursor);
  const Operand stored = next_operand(tile, cursor);
  const uint32_t first_column = next_word(tile, cursor), transposed = next_word(tile, cursor);
  const uint32_t depth = next_word(tile, cursor);
  const ProductPairs pairs = {cursor, count, biased, first_row};
  cursor += 3 * count;
  if (command == Command::kFinish) return finish_product(tile, width, pairs, bias);

  const Operand weights = {stored.is_absent, stored.data,
                           transposed ? stored.column_step : stored.row_step,
                           transposed ? stored.row_step : stored.column_step, stored.storage};
  const int64_t corner = first_row * weights.row_step + first_column * weights.column_step;
  const uint32_t most_columns = uint32_t(tile.params->panel_depth);
  for (uint32_t row = 0; row < width; row += kPanelQuads * kLanes) {
    for (uint32_t column = 0; column < depth; column += most_columns) {
      const uint32_t rows = lesser(width - row, kPanelQuads * kLanes);
      const uint32_t columns = lesser(depth - column, most_columns);
      const Panel panel = {row,    rows,    (rows + kLanes - 1) / kLanes,
                           column, columns, column + columns == depth};
      if (row > 0 || column > 0) block_barrier();
      if (!weights.is_absent && weights.storage == Storage::kComputed) {
        stage_panel(tile, weights, Storage::kComputed, corner, panel);
      } else {
        stage_panel(tile, weights, weights.storage, corner, panel);
      }
      block_barrier();
      // Blocks of four rows load less, but would leave most threads idle on a small product.
      if ((panel.quads * count << tile.quad_shift) * kLanes <= kTileThreads) {
        multiply_panel<1>(tile, panel, pairs, bias);
      } else {
        multiply_panel<kLanes>(tile, panel, pairs, bias);
      }
    }
  }
}

struct OuterProducts {
  uint32_t width, depth;
  int64_t corner, row_step;
  bool overwrites;
  uint32_t pairs, end;
};

// Adds the tile's outer products to this block's row of partial sums.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void sum_outer_products(BATCHOPS_IN(Tile) tile, BATCHOPS_IN(Operand) partial,
                                     BATCHOPS_IN(OuterProducts) outer) {
  GPU_GLOBAL T* const matrix =
      reinterpret_cast<GPU_GLOBAL T*>(partial.data) + tile.block * partial.row_step + outer.corner;
  const uint32_t down = (outer.width + kLanes - 1) / kLanes;
  const uint32_t across = (outer.depth + kLanes - 1) / kLanes;
  for (uint32_t item = tile.index; item < down * across; item += kTileThreads) {
    const uint32_t row = item / across, column = item % across;
    T sums[kLanes][kLanes] = {};
    for (uint32_t pair = outer.pairs; pair < outer.end; pair += 2) {
      const uint32_t left = word_at(tile, pair), right = word_at(tile, pair + 1);
      for (uint32_t quad = 0; quad * kLanes < tile.samples; ++quad) {
        T x[kLanes][kLanes], y[kLanes];
        GPU_FOR_LANES(i) {
          read_quad(quad_at(tile, left + lesser(row + i * down, outer.width - 1), quad), x[i]);
        }
        GPU_FOR_LANES(j) {
          read_quad(quad_at(tile, right + lesser(column + j * across, outer.depth - 1), quad), y);
          GPU_FOR_LANES(i) { GPU_FOR_LANES(sample) sums[i][j] += x[i][sample] * y[sample]; }
        }
      }
    }
    // All the loads come before any store, so that they are in flight together.
    GPU_UNROLL
    for (int stores = 0; stores < 2; ++stores) {
      if (!stores && outer.overwrites && tile.is_first) continue;
      GPU_FOR_LANES(i) {
        GPU_FOR_LANES(j) {
          if (row + i * down >= outer.width || column + j * across >= outer.depth) continue;
          GPU_GLOBAL T* const entry =
              matrix + (row + i * down) * outer.row_step + (column + j * across);
          if (stores) {
            *entry = sums[i][j];
          } else {
            sums[i][j] += *entry;
          }
        }
      }
    }
  }
}

// Writes each sample's outer products to its own row of a parameter Jacobian.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void write_outer_products(BATCHOPS_IN(Tile) tile, BATCHOPS_IN(Operand) result,
                                       BATCHOPS_IN(OuterProducts) outer) {
  for (uint32_t item = tile.index; item < outer.width * outer.depth; item += kTileThreads) {
    const uint32_t row = item / outer.depth, column = item % outer.depth;
    const int64_t entry = outer.corner + row * outer.row_step + column;
    for (uint32_t quad = 0; quad * kLanes < tile.samples; ++quad) {
      T sums[kLanes] = {};
      for (uint32_t pair = outer.pairs; pair < outer.end; pair += 2) {
        T x[kLanes], y[kLanes];
        read_quad(quad_at(tile, word_at(tile, pair) + row, quad), x);
        read_quad(quad_at(tile, word_at(tile, pair + 1) + column, quad), y);
        GPU_FOR_LANES(i) sums[i] += x[i] * y[i];
      }
      GPU_FOR_LANES(i) {
        if (quad * kLanes + i >= tile.samples) continue;
        const int64_t sample = tile.first_sample + quad * kLanes + i;
        if (!outer.overwrites) sums[i] += read_entry<T>(result, sample, entry);
        write_entry(result, sample, entry, sums[i]);
      }
    }
  }
}

template <typename Tile>
GPU_FUNCTION void outer_products(BATCHOPS_IN(Tile) tile, Cursor cursor, Command command) {
  const uint32_t width = next_word(tile, cursor), depth = next_word(tile, cursor);
  const Operand result = next_operand(tile, cursor);
  const int64_t corner = next_number<kStepWords>(tile, cursor);
  const uint32_t row_step = next_word(tile, cursor), overwrites = next_word(tile, cursor);
  const uint32_t count = next_word(tile, cursor);
  const OuterProducts outer = {
      width, depth, corner, row_step, overwrites != 0, cursor, cursor + 2 * count};
  cursor = outer.end;
  if (command == Command::kOuterSum) {
    sum_outer_products(tile, result, outer);
  } else {
    write_outer_products(tile, result, outer);
  }
}

}  // namespace gpu
}  // namespace batchops
