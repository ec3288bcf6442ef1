// A call keeps nothing on the device: its commands travel in the launch's own parameters. So it
// needs no warm-up, and is safe on any stream, in any memory pool and in a captured graph.
#include "ops/gpu/derivatives/run.h"

#include <utility>

#include "ops/gpu/derivatives/bindings.h"
#include "ops/gpu/derivatives/tiling.h"
#include "ops/gpu/derivatives/wide.h"
#include "ops/gpu/launch.h"
#include "plan/rounding.h"

namespace batchops::gpu {
namespace {

using derivatives::Instruction;
using derivatives::Op;
using derivatives::Plan;

Storage storage_of(const Tensor& tensor) {
  const int32_t dtype = dtype_code(tensor);
  if (dtype == aoti_torch_dtype_float16()) return Storage::kFloat16;
  return dtype == aoti_torch_dtype_bfloat16() ? Storage::kBFloat16 : Storage::kComputed;
}

// The stride that walks dims [begin, end) in order, if there is one.
std::optional<int64_t> merged_stride(const Tensor& tensor, int64_t begin, int64_t end) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  Nest nest;
  for (int64_t dim = begin; dim < end; ++dim) nest.append({sizes[dim], 0, strides[dim]});
  return nest.depth() > 1 ? std::nullopt : std::optional(nest.innermost().src);
}

// The outer products that reach one parameter's gradient, or one output's part of its Jacobian.
struct Cover {
  int count = 0;
  bool first_is_whole = false;
  const Instruction* first = nullptr;
};

using Covers = std::map<std::pair<int, int>, Cover>;  // by parameter and output

Covers covers_of(const Plan& plan, const PlanTensors& tensors) {
  Covers covers;
  for (const Instruction& each : plan.instructions) {
    if (each.op != Op::kOuter) continue;
    Cover& cover = covers[{each.matrix.parameter, each.output}];
    if (cover.count++ > 0) continue;
    cover.first = &each;
    cover.first_is_whole =
        int64_t{each.width} * each.depth == tensors.parameters[each.matrix.parameter].numel();
  }
  return covers;
}

class Run {
 public:
  Run(const Plan& plan, const PlanTensors& tensors, const Covers& covers, int64_t samples)
      : plan_(plan),
        tensors_(tensors),
        covers_(covers),
        like_(tensors.inputs[0]),
        samples_(samples),
        real_bytes_(std::max<int64_t>(like_.element_size(), sizeof(float))),
        commands_(plan, real_bytes_),
        bindings_(like_) {
    for (const auto& [parameter, result] : tensors.outers) {
      if (tensors.each_sample) break;
      first_sums_[parameter] = std::exchange(sum_count_, sum_count_ + result.numel());
    }
    tiling_ = choose_tiling(plan, {samples, commands_.row_count(), real_bytes_, sum_count_,
                                   platform_of(like_) == Platform::kMetal});
    if (tiling_.home != Home::kOnChip)
      workspace_ = allocate_reals(tiling_.workspace_quads * kLanes);
    if (sum_count_ > 0) partial_sums_ = allocate_reals(partial_rows() * sum_count_);
  }

  void start() {
    describe_operands();
    write_commands();
    TileParams params = tile_params();
    if (is_wide()) {
      run_in_chunks(params);
    } else {
      launch_tiles(params, first_command_, commands_.words().size(), tiling_.blocks);
    }
    bindings_.copy_results_out();
    if (partial_sums_) add_partial_sums();
  }

 private:
  bool is_wide() const { return tiling_.home == Home::kWide; }
  int64_t partial_rows() const { return is_wide() ? 1 : tiling_.blocks; }
  int64_t batch_dims() const { return like_.dim() - 1; }
  std::string kernel(const char* name) const { return name + std::to_string(real_bytes_); }

  Tensor allocate_reals(int64_t count) const {
    return allocate({&count, 1}, real_bytes_ == 8 ? dtype_code(like_) : aoti_torch_dtype_float32(),
                    device_of(like_));
  }

  void describe_operands() {
    std::vector<Tensor> all;
    const auto append = [&](const std::vector<Tensor>& more) {
      all.insert(all.end(), more.begin(), more.end());
    };
    append(tensors_.inputs);
    append(tensors_.gradients);
    const size_t first_parameter = all.size();
    append(tensors_.parameters);
    const size_t first_result = all.size();
    append(tensors_.stores);
    for (const auto& [parameter, result] : tensors_.outers) {
      if (tensors_.each_sample) all.push_back(result);
    }
    // The workspace, the partial sums and spilled commands may follow.
    const std::vector<Address> addresses = bindings_.add_all(all, first_result, 3);

    const Storage storage = storage_of(like_);
    for (size_t i = 0; i < all.size(); ++i) {
      const bool is_parameter = first_parameter <= i && i < first_result;
      const int64_t rank = all[i].dim();
      const int64_t split = is_parameter ? std::min<int64_t>(rank, 1) : batch_dims();
      // A parameter with more than two dims may have no such strides, and no program reads it.
      const uint32_t operand =
          commands_.operand(addresses[i], storage, merged_stride(all[i], 0, split).value_or(0),
                            merged_stride(all[i], split, rank).value_or(0));
      (is_parameter ? parameters_ : i < first_result ? loads_ : results_).push_back(operand);
    }
    const Address sums = partial_sums_ ? bindings_.add(*partial_sums_) : Address{};
    size_t next = tensors_.stores.size();
    for (const auto& [parameter, result] : tensors_.outers) {
      outers_[parameter] =
          tensors_.each_sample
              ? results_[next++]
              : commands_.operand({sums.buffer, sums.offset + first_sums_[parameter] * real_bytes_},
                                  Storage::kComputed, sum_count_, 1);
    }
    first_command_ = commands_.words().size();
  }

  // Whether the first outer product of each part of this result covers it, so nothing need clear
  // it.
  bool is_covered(int parameter) const {
    const auto whole = [&](int output) {
      const auto found = covers_.find({parameter, output});
      return found != covers_.end() && found->second.first_is_whole;
    };
    if (!tensors_.each_sample) return whole(derivatives::kNone);
    for (int output = 0; output < tensors_.outers.at(parameter).size(batch_dims()); ++output) {
      if (!whole(output)) return false;
    }
    return true;
  }

  void write_commands() {
    const bool each_sample = tensors_.each_sample, torch_sums = is_wide() && !each_sample;
    for (const auto& [parameter, result] : tensors_.outers) {
      if (torch_sums || is_covered(parameter)) continue;
      commands_.erase(each_sample ? Command::kEraseEach : Command::kEraseSum, outers_[parameter],
                      result.numel() / (each_sample ? samples_ : 1));
    }
    commands_.clear_loaded_slots();
    for (size_t i = 0; i < loads_.size(); ++i) {
      commands_.load(i < tensors_.inputs.size() ? Command::kLoadInput : Command::kLoadGradient,
                     loads_[i], plan_.loads[i]);
    }
    for (const Instruction& each : plan_.instructions) {
      const bool by_torch =
          each.op == Op::kOuter ? torch_sums : is_wide() && is_large_product(each);
      if (by_torch) pauses_.push_back({std::ssize(commands_.words()), &each});
      if (each.op == Op::kOuter) {
        if (!by_torch) write_outer(each);
      } else if (each.op != Op::kProduct) {
        commands_.elementwise(each);
      } else if (!by_torch || each.biased > 0 ||
                 plan_.pairs[each.begin].gain != derivatives::kNone) {
        commands_.product(by_torch ? Command::kFinish : Command::kProduct, each, parameters_);
      }
    }
    for (size_t i = 0; i < plan_.stores.size(); ++i) commands_.store(results_[i], plan_.stores[i]);
  }

  void write_outer(const Instruction& each) {
    const derivatives::Matrix& m = each.matrix;
    const Tensor& parameter = tensors_.parameters[m.parameter];
    const int64_t step = columns_of(parameter);
    const int64_t part = tensors_.each_sample ? each.output * parameter.numel() : 0;
    commands_.outer(tensors_.each_sample ? Command::kOuterEach : Command::kOuterSum, each,
                    {outers_[m.parameter], part + m.row * step + m.column, step,
                     covers_.at({m.parameter, each.output}).first == &each});
  }

  TileParams tile_params() {
    TileParams params{};
    params.end_sample = samples_;
    params.quad_shift = tiling_.quad_shift;
    params.quad_step = tiling_.quad_step;
    params.row_step = tiling_.row_step;
    params.block_step = tiling_.block_step;
    params.panel_depth = tiling_.panel_depth;
    if (workspace_) params.workspace = bindings_.add(*workspace_);
    const std::vector<uint32_t>& words = commands_.words();
    params.is_spilled = words.size() > kInlineWords || std::ranges::max(words) > UINT16_MAX;
    if (params.is_spilled) {
      params.spilled = bindings_.add(spill(words));
    } else {
      std::ranges::copy(words, params.words);
    }
    return params;
  }

  Tensor spill(const std::vector<uint32_t>& words) const {
    const int64_t count = words.size();
    const Tensor spilled = allocate({&count, 1}, aoti_torch_dtype_int32(), device_of(like_));
    for (int64_t first = 0; first < count; first += kWordsPerSpill) {
      SpillParams params{first, std::min<int64_t>(count - first, kWordsPerSpill), {}};
      std::copy_n(&words[first], params.count, params.words);
      launch("derivatives_spill", {spilled}, params, {ceil_div(params.count, kBlockThreads)});
    }
    return spilled;
  }

  void launch_tiles(TileParams& params, int64_t begin, int64_t end, int64_t blocks) const {
    if (begin == end) return;
    params.begin = begin;
    params.end = end;
    launch(kernel(workspace_ ? "derivatives_off_chip_" : "derivatives_on_chip_"),
           bindings_.buffers(), params,
           {blocks, tiling_.shared_quads * kLanes * real_bytes_, kTileThreads});
  }

  // Each block has one tile of a chunk, which stays in the workspace from one launch to the next.
  void run_in_chunks(TileParams& params) const {
    const int64_t tile = kLanes << tiling_.quad_shift, chunk = tiling_.blocks * tile;
    WideProducts products(plan_, commands_, tensors_.parameters, *workspace_, chunk);
    if (partial_sums_) set_to_zero(*partial_sums_);
    for (int64_t first = 0; first < samples_; first += chunk) {
      const int64_t samples = std::min(chunk, samples_ - first), blocks = ceil_div(samples, tile);
      params.first_sample = first;
      params.end_sample = first + samples;
      int64_t done = first_command_;
      for (const auto& [position, each] : pauses_) {
        launch_tiles(params, std::exchange(done, position), position, blocks);
        if (each->op == Op::kProduct) {
          products.multiply(*each, blocks * tile);
        } else {
          products.add_outer(*each, samples, *partial_sums_,
                             first_sums_.at(each->matrix.parameter));
        }
      }
      launch_tiles(params, done, commands_.words().size(), blocks);
    }
  }

  void add_partial_sums() const {
    for (auto next = tensors_.outers.begin(); next != tensors_.outers.end();) {
      TotalParams params{partial_rows(), sum_count_, static_cast<int64_t>(storage_of(like_)), {}};
      Bindings bindings(*partial_sums_);
      int64_t blocks = 0;
      for (Total& total : params.totals) {
        if (next == tensors_.outers.end()) break;
        const auto& [parameter, result] = *next++;
        blocks += ceil_div(result.numel(), kTotalsPerBlock);
        total = {bindings.add(result), first_sums_.at(parameter), result.numel(), blocks};
      }
      if (blocks == 0) continue;
      launch(kernel("derivatives_total_"), bindings.buffers(), params,
             {blocks, kBlockThreads * real_bytes_});
    }
  }

  // Torch runs `instruction` when the commands before `position` have run.
  struct Pause {
    int64_t position;
    const Instruction* instruction;
  };

  const Plan& plan_;
  const PlanTensors& tensors_;
  const Covers& covers_;
  const Tensor& like_;
  const int64_t samples_, real_bytes_;
  CommandWriter commands_;
  Bindings bindings_;
  Tiling tiling_;
  std::optional<Tensor> workspace_, partial_sums_;
  std::map<int64_t, int64_t> first_sums_;  // of each parameter, in a row of partial sums
  int64_t sum_count_ = 0, first_command_ = 0;
  std::vector<uint32_t> loads_, parameters_, results_;  // operands
  std::map<int64_t, uint32_t> outers_;
  std::vector<Pause> pauses_;
};

// A half-precision Jacobian that is added to more than once would be rounded more than once.
void run_in_float32(const Plan& plan, const PlanTensors& tensors) {
  const int32_t float32 = aoti_torch_dtype_float32();
  PlanTensors widened = tensors;
  for (std::vector<Tensor>* list : {&widened.inputs, &widened.parameters}) {
    for (Tensor& each : *list) each = copy_of(each, float32);
  }
  for (auto& [parameter, each] : widened.outers) {
    each = allocate(shape_of(each), float32, device_of(each));
  }
  run_plan(plan, widened);
  for (const auto& [parameter, result] : tensors.outers) {
    copy_into(result, widened.outers.at(parameter));
  }
}

}  // namespace

void run_plan(const Plan& plan, PlanTensors tensors) {
  const Tensor like = tensors.inputs[0];
  require(platform_of(like) != Platform::kMetal || dtype_code(like) != aoti_torch_dtype_float64(),
          "inputs must not be float64 on an Apple GPU, which has no such type; use float32");
  for (const Tensor& parameter : tensors.parameters) {
    require(parameter.numel() <= INT32_MAX, "parameters must have under 2^31 entries on a GPU");
  }
  const int64_t batch_dims = like.dim() - 1;
  const int64_t samples = checked_product(shape_of(like).first(batch_dims), "inputs");
  if (samples == 0) {
    for (const auto& [parameter, result] : tensors.outers) set_to_zero(result);
    return;
  }

  const Covers covers = covers_of(plan, tensors);
  if (tensors.each_sample && storage_of(like) != Storage::kComputed &&
      std::ranges::any_of(covers, [](const auto& each) { return each.second.count > 1; })) {
    return run_in_float32(plan, tensors);
  }
  for (std::vector<Tensor>* list : {&tensors.inputs, &tensors.gradients}) {
    for (Tensor& each : *list) {
      if (merged_stride(each, 0, batch_dims) && merged_stride(each, batch_dims, each.dim()))
        continue;
      each = copy_of(each, dtype_code(each));
    }
  }
  Run(plan, tensors, covers, samples).start();
}

}  // namespace batchops::gpu
