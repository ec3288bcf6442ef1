// An activation is one long chain of dependent operations. Interleaving the chains of several
// vectors fills the pipeline, and on x86 GCC does that only when asked.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "cpu/derivatives/elementwise.h"

#include <utility>

#include "core/activations.h"
#include "cpu/derivatives/vector_math.h"

namespace batchops::cpu {
namespace {

using derivatives::kOrders;
using derivatives::Term;

// Activates `Count` vectors, starting at element `at`, up to derivative `Orders - 1`.
template <typename T, Function F, int Orders, int Count>
BATCHOPS_INLINE void activate_vectors(T a, T b, const T* source,
                                      const std::array<T*, kOrders>& targets, int64_t at) {
  Jet<Vec<T>> jets[Count];
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) {
    jets[i] =
        Activations<VectorMath<T>>::evaluate(F, load<Vec<T>>(source + at + i * kLanes<T>), a, b);
  }
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) {
    const Vec<T> orders[] = {jets[i].value, jets[i].first, jets[i].second, jets[i].third};
#pragma GCC unroll 4
    for (int order = 0; order < Orders; ++order) {
      if (targets[order]) store(targets[order] + at + i * kLanes<T>, orders[order]);
    }
  }
}

template <typename T, Function F, int Orders>
void activate_with(T a, T b, const T* source, std::array<T*, kOrders> targets, int64_t length) {
  constexpr int kBlock = 4;
  int64_t at = 0;
  for (; at + kBlock * kLanes<T> <= length; at += kBlock * kLanes<T>) {
    activate_vectors<T, F, Orders, kBlock>(a, b, source, targets, at);
  }
  for (; at < length; at += kLanes<T>) activate_vectors<T, F, Orders, 1>(a, b, source, targets, at);
}

// One loop for each function, with and without the orders above the first.
template <typename T, size_t... Index>
constexpr auto activation_loops(std::index_sequence<Index...>) {
  return std::array{&activate_with < T, Function(Index / 2), Index % 2 ? kOrders : 2 > ...};
}

// Sums `Count` vectors, starting at element `at`.
template <typename T, int Count>
BATCHOPS_INLINE void sum_vectors(std::span<const Term> terms, T* const* slots, T* target,
                                 int64_t at) {
  Vec<T> sums[Count] = {};
  for (const Term& term : terms) {
    const Vec<T> scale = splat(T(term.scale));
    const auto factor = [&](int which, int i) {
      return load<Vec<T>>(slots[term.factors[which]] + at + i * kLanes<T>);
    };
    if (term.count == 2) {
      for (int i = 0; i < Count; ++i) sums[i] += scale * factor(0, i) * factor(1, i);
    } else if (term.count == 3) {
      for (int i = 0; i < Count; ++i) sums[i] += scale * factor(0, i) * factor(1, i) * factor(2, i);
    } else if (term.count == 1) {
      for (int i = 0; i < Count; ++i) sums[i] += scale * factor(0, i);
    } else {
      for (int i = 0; i < Count; ++i) sums[i] += scale;
    }
  }
  for (int i = 0; i < Count; ++i) store(target + at + i * kLanes<T>, sums[i]);
}

}  // namespace

template <typename T>
void activate(const derivatives::Activation& activation, const T* source,
              std::array<T*, kOrders> targets, int64_t length) {
  static constexpr auto kLoops =
      activation_loops<T>(std::make_index_sequence<2 * kFunctionCount>());
  const bool curved = targets[2] || targets[3];
  kLoops[2 * int(activation.function) + curved](activation.a, activation.b, source, targets,
                                                length);
}

template <typename T>
void sum_terms(std::span<const Term> terms, T* const* slots, T* target, int64_t length) {
  constexpr int kBlock = 8;
  int64_t at = 0;
  for (; at + kBlock * kLanes<T> <= length; at += kBlock * kLanes<T>) {
    sum_vectors<T, kBlock>(terms, slots, target, at);
  }
  if (at + kBlock / 2 * kLanes<T> <= length) {
    sum_vectors<T, kBlock / 2>(terms, slots, target, at);
    at += kBlock / 2 * kLanes<T>;
  }
  for (; at < length; at += kLanes<T>) sum_vectors<T, 1>(terms, slots, target, at);
}

template void activate(const derivatives::Activation&, const float*, std::array<float*, kOrders>,
                       int64_t);
template void activate(const derivatives::Activation&, const double*, std::array<double*, kOrders>,
                       int64_t);
template void sum_terms(std::span<const Term>, float* const*, float*, int64_t);
template void sum_terms(std::span<const Term>, double* const*, double*, int64_t);

}  // namespace batchops::cpu
