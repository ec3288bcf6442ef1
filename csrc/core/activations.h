// Each activation with its first three derivatives. The third serves the backward of a Hessian.
//
// At a kink each derivative takes the side that torch's autograd takes.
#pragma once

#include "core/activations_math.h"

namespace batchops {

// The numbers and the constants `a` and `b` are those of Function in program.py.
enum class Function : int {
  kTanh,
  kSigmoid,
  kSin,
  kCos,
  kSoftplus,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kLeakyRelu,
  kElu,
  kExp,
  kAffine,
  kRsqrt,
};

BATCHOPS_CONSTANT int kFunctionCount = int(Function::kRsqrt) + 1;

BATCHOPS_INLINE bool is_piecewise_linear(Function function) {
  return function == Function::kRelu || function == Function::kLeakyRelu ||
         function == Function::kAffine;
}

template <typename V>
struct Jet {
  V value, first, second, third;
};

// activations_math.h describes `M`.
template <typename M>
struct Activations {
  using T = typename M::Real;
  using V = typename M::Value;
  using E = Elementary<M>;

  static BATCHOPS_INLINE Jet<V> tanh(V x) {
    const V y = E::tanh(x);
    const V slope = T(1) - y * y;
    return Jet<V>{y, slope, T(-2) * y * slope, slope * (T(4) - T(6) * slope)};
  }

  // Built from small = exp(-|x|), so that nothing cancels in either tail.
  static BATCHOPS_INLINE Jet<V> sigmoid(V x, V small) {
    const V high = T(1) / (T(1) + small), low = small * high;
    const V slope = low * high;
    return Jet<V>{x < T(0) ? low : high, slope, slope * M::copy_sign(high - low, -x),
                  slope * (T(1) - T(6) * slope)};
  }

  static BATCHOPS_INLINE Jet<V> sigmoid(V x) { return sigmoid(x, E::decay(-M::abs(x))); }

  // A sinusoid of frequency `a`, from its value and its value a quarter turn later.
  static BATCHOPS_INLINE Jet<V> wave(V now, V later, T a) {
    return Jet<V>{now, a * later, -a * a * now, -a * a * a * later};
  }

  static BATCHOPS_INLINE Jet<V> sin(V x, T a) {
    const SinCos<V> angle = M::sin_cos(a * x);
    return wave(angle.sine, angle.cosine, a);
  }

  static BATCHOPS_INLINE Jet<V> cos(V x, T a) {
    const SinCos<V> angle = M::sin_cos(a * x);
    return wave(angle.cosine, -angle.sine, a);
  }

  static BATCHOPS_INLINE Jet<V> softplus(V x, T beta, T threshold) {
    const V z = beta * x;
    const V small = E::decay(-M::abs(z));
    const V value = (E::at_least(z, T(0)) + E::log1p(small)) / beta;
    const Jet<V> gate = sigmoid(z, small);
    return Jet<V>{z > threshold ? x : value, z > threshold ? E::all(T(1)) : gate.value,
                  z >= threshold ? V() : beta * gate.first,
                  z >= threshold ? V() : beta * beta * gate.second};
  }

  // x * gate(x). `bounded` is x, or any finite number where the gate is flat.
  static BATCHOPS_INLINE Jet<V> gated(V x, V bounded, Jet<V> gate) {
    return Jet<V>{x * gate.value, gate.value + bounded * gate.first,
                  T(2) * gate.first + bounded * gate.second,
                  T(3) * gate.second + bounded * gate.third};
  }

  static BATCHOPS_INLINE V within(V x, T limit) {
    return E::at_most(E::at_least(x, -limit), limit);
  }

  static BATCHOPS_INLINE Jet<V> silu(V x) { return gated(x, within(x, T(1000)), sigmoid(x)); }

  static BATCHOPS_INLINE Jet<V> gelu(V x) {
    const V z = within(x, T(40));
    const V bell = E::decay(T(-0.5) * z * z);
    const V density = T(0.3989422804014327) * bell;
    return gated(x, z,
                 Jet<V>{E::normal_cdf(z, bell), density, -z * density, (z * z - T(1)) * density});
  }

  // (1 + tanh(u)) / 2 = sigmoid(2 u), which keeps its accuracy in the left tail.
  static BATCHOPS_INLINE Jet<V> gelu_tanh(V x) {
    const T linear = T(1.5957691216057308), cubic = T(0.07135481627260025);
    const V z = within(x, T(40));
    const Jet<V> s = sigmoid(z * (linear + cubic * z * z));
    const V rate = linear + T(3) * cubic * z * z, bend = T(6) * cubic * z;
    const V third =
        rate * (s.third * rate * rate + T(3) * s.second * bend) + T(6) * cubic * s.first;
    return gated(x, z,
                 Jet<V>{s.value, s.first * rate, s.second * rate * rate + s.first * bend, third});
  }

  static BATCHOPS_INLINE Jet<V> relu(V x) {
    return Jet<V>{E::at_least(x, T(0)), x <= T(0) ? V() : E::all(T(1)), V(), V()};
  }

  static BATCHOPS_INLINE Jet<V> leaky_relu(V x, T negative_slope) {
    const V slope = x > T(0) ? E::all(T(1)) : E::all(negative_slope);
    return Jet<V>{slope * x, slope, V(), V()};
  }

  static BATCHOPS_INLINE Jet<V> elu(V x, T alpha, T scale) {
    const V negative = E::at_most(x, T(0));
    const V tail = alpha * scale * E::decay(negative);
    const V curvature = x >= T(0) ? V() : tail;
    return Jet<V>{x > T(0) ? scale * x : alpha * scale * E::expm1(negative),
                  x > T(0) ? E::all(scale) : tail, curvature, curvature};
  }

  static BATCHOPS_INLINE Jet<V> exp(V x) {
    const V y = E::exp(x);
    return Jet<V>{y, y, y, y};
  }

  // A finite constant near rsqrt(x), by which x can be scaled to about 1.
  static BATCHOPS_INLINE Jet<V> rsqrt_scale(V x) {
    const V y = T(1) / M::sqrt(E::at_least(x, T(1e-36)));
    return Jet<V>{E::at_least(y, T(1e-18)), V(), V(), V()};
  }

  static BATCHOPS_INLINE Jet<V> rsqrt(V x) {
    const V y = T(1) / M::sqrt(x), inverse = y * y, slope = T(-0.5) * y * inverse;
    return Jet<V>{y, slope, T(-1.5) * slope * inverse, T(3.75) * slope * inverse * inverse};
  }

  static BATCHOPS_INLINE Jet<V> evaluate(Function function, V x, T a, T b) {
    switch (function) {
      case Function::kTanh:
        return tanh(x);
      case Function::kSigmoid:
        return sigmoid(x);
      case Function::kSin:
        return sin(x, a);
      case Function::kCos:
        return cos(x, a);
      case Function::kSoftplus:
        return softplus(x, a, b);
      case Function::kSilu:
        return silu(x);
      case Function::kGelu:
        return gelu(x);
      case Function::kGeluTanh:
        return gelu_tanh(x);
      case Function::kRelu:
        return relu(x);
      case Function::kLeakyRelu:
        return leaky_relu(x, a);
      case Function::kElu:
        return elu(x, a, b);
      case Function::kExp:
        return exp(x);
      case Function::kRsqrt:
        return a == T(1) ? rsqrt_scale(x) : rsqrt(x);
      case Function::kAffine:
        break;
    }
    return Jet<V>{a * x + b, E::all(a), V(), V()};
  }
};

}  // namespace batchops
