// Branch-free elementary functions for the activations, on scalars or vectors of float or double.
//
// `M` is a struct from the back end that holds the few operations which each spells differently:
//   Real, Value            the element type, and a scalar or vector of it
//   abs, copy_sign, sqrt   as in C
//   round(x)               the nearest integer, for |x| < 2^20
//   power_of_two(n)        2^n, for an integer n whose result is a normal number
//   sin_cos(x)             a SinCos<Value>
//
// Out of their ranges, round and power_of_two may return anything: such results are discarded.
// The polynomials are Chebyshev fits on the ranges stated. NaN passes through every function.
#pragma once

#include "core/portable.h"

namespace batchops {

template <typename V>
struct SinCos {
  V sine, cosine;
};

// c0 + x * (c1 + x * (c2 + ...))
template <typename V, typename T>
BATCHOPS_INLINE V polynomial(V x, T c0, T c1) {
  return c0 + x * c1;
}

template <typename V, typename T, typename... Rest>
BATCHOPS_INLINE V polynomial(V x, T c0, T c1, T c2, Rest... rest) {
  return c0 + x * polynomial(x, c1, c2, rest...);
}

template <typename T>
struct Series;

template <>
struct Series<float> {
  // (expm1(r) - r) / r^2 for |r| <= log(2) / 2
  template <typename V>
  static BATCHOPS_INLINE V exponential(V r) {
    return polynomial(r, 0.5f, 0.16666576f, 0.041666556f, 0.008363195f, 0.0013926204f);
  }
  // (tanh(x) - x) / x^3 in z = x^2, for |x| <= 0.9
  template <typename V>
  static BATCHOPS_INLINE V hyperbolic(V z) {
    return polynomial(z, -0.33333333f, 0.13333263f, -0.05395389f, 0.02175941f, -0.008450872f,
                      0.0027591193f, -0.0005203527f);
  }
  // 2 (atanh(s) - s) / s^3 in z = s^2, for |s| <= 1/3
  template <typename V>
  static BATCHOPS_INLINE V logarithm(V z) {
    return polynomial(z, 0.6666667f, 0.39999706f, 0.28592357f, 0.21706575f, 0.2322433f);
  }
  // (P(normal > x) exp(x^2 / 2) / (1 - t) - 1/2) / t in t = x / (x + 4), until exp underflows
  template <typename V>
  static BATCHOPS_INLINE V normal_tail(V t) {
    return polynomial(t, -1.0957692f, 1.3084644f, -0.79816616f, 0.075028874f, 0.1713287f,
                      -0.0024085548f, -0.11120942f, 0.062000487f, -0.009490214f);
  }
  static BATCHOPS_INLINE float exp_underflow() { return -86.5f; }
  static BATCHOPS_INLINE float exp_overflow() { return 89.0f; }
};

#if !defined(__METAL_VERSION__)
template <>
struct Series<double> {
  template <typename V>
  static BATCHOPS_INLINE V exponential(V r) {
    return polynomial(r, 0.5000000000000001, 0.16666666666666669, 0.04166666666662404,
                      0.008333333333330055, 0.0013888888917258759, 0.00019841269863088255,
                      2.4801521225986432e-05, 2.7557268406190795e-06, 2.7620121717381933e-07,
                      2.51004110820149e-08);
  }
  template <typename V>
  static BATCHOPS_INLINE V hyperbolic(V z) {
    return polynomial(z, -0.3333333333333333, 0.13333333333333125, -0.05396825396806158,
                      0.021869488529109107, -0.008863235394320356, 0.003592126459550889,
                      -0.00145582235941365, 0.0005899641637897441, -0.00023889197007555244,
                      9.626974354985488e-05, -3.798830638077052e-05, 1.402208799041075e-05,
                      -4.404576798562937e-06, 9.984237936271776e-07, -1.1687858974397003e-07);
  }
  template <typename V>
  static BATCHOPS_INLINE V logarithm(V z) {
    return polynomial(z, 0.6666666666666666, 0.40000000000014585, 0.2857142856710876,
                      0.22222222717427864, 0.18181789436132859, 0.15385570064958623,
                      0.13314144209654935, 0.12001072809590713, 0.08800738486144674,
                      0.1616404561194353);
  }
  template <typename V>
  static BATCHOPS_INLINE V normal_tail(V t) {
    return polynomial(
        t, -1.0957691216057306, 1.308461756788524, -0.7980760133784927, 0.07384891913945757,
        0.17900823767173954, -0.03007923931941971, -0.054464309833287816, -0.0005119289374736746,
        0.017804492855710077, 0.005116867153141329, 0.0013714915116668357, -0.021501992635326816,
        0.047201669278774026, -0.10143965696559325, 0.1725853511363008, -0.22210746205342916,
        0.21855714095364498, -0.1592062024871331, 0.08091129330833866, -0.026516615890058153,
        0.004918391171180497, -0.0003774977529840075);
  }
  static BATCHOPS_INLINE double exp_underflow() { return -707.0; }
  static BATCHOPS_INLINE double exp_overflow() { return 710.0; }
};
#endif

template <typename M>
struct Elementary {
  using T = typename M::Real;
  using V = typename M::Value;

  static BATCHOPS_INLINE V all(T x) { return x - V(); }
  static BATCHOPS_INLINE V at_most(V x, T limit) { return all(limit) < x ? all(limit) : x; }
  static BATCHOPS_INLINE V at_least(V x, T limit) { return all(limit) > x ? all(limit) : x; }

  // exp(x) = 2^exponent * (1 + fraction)
  struct Split {
    V exponent, fraction;
  };

  static BATCHOPS_INLINE Split split_exp(V x) {
    const V n = M::round(x * T(1.4426950408889634));
    // log(2) in two parts, the first so short that its product is exact without a fused multiply.
    const V r = (x - n * T(0.693115234375)) - n * T(3.194618494530942e-05);
    return Split{n, r + r * r * Series<T>::exponential(r)};
  }

  // For x <= 0. Results too small to be normal numbers become zero, since some CPUs crawl on them.
  static BATCHOPS_INLINE V decay(V x) {
    const Split e = split_exp(x);
    const V power = M::power_of_two(e.exponent);
    return x < Series<T>::exp_underflow() ? V() : power * e.fraction + power;
  }

  static BATCHOPS_INLINE V exp(V x) {
    // The largest results would need a power of two that overflows.
    const Split e = split_exp(at_most(x, Series<T>::exp_overflow()));
    const V result = M::power_of_two(e.exponent - T(1)) * (T(2) + T(2) * e.fraction);
    return x < Series<T>::exp_underflow() ? V() : result;
  }

  // For x <= 0.
  static BATCHOPS_INLINE V expm1(V x) {
    const Split e = split_exp(at_least(x, T(-40)));
    const V power = M::power_of_two(e.exponent);
    return power * e.fraction + (power - T(1));
  }

  // For 0 <= x <= 1.
  static BATCHOPS_INLINE V log1p(V x) {
    const V s = x / (T(2) + x);
    return x - s * (x - s * s * Series<T>::logarithm(s * s));
  }

  static BATCHOPS_INLINE V tanh(V x) {
    const V size = M::abs(x);
    const Split e = split_exp(size + size);
    const V power = M::power_of_two(e.exponent);
    const V far = T(1) - T(2) / (power * e.fraction + (power + T(1)));
    // Near zero that difference would cancel.
    const V square = size * size;
    const V near = size + size * square * Series<T>::hyperbolic(square);
    return M::copy_sign(size < T(0.9) ? near : size > T(20) ? all(T(1)) : far, x);
  }

  // P(normal < x) for finite x, given bell = exp(-x^2 / 2).
  static BATCHOPS_INLINE V normal_cdf(V x, V bell) {
    const V t = M::abs(x) / (M::abs(x) + T(4));
    const V ratio = T(0.5) + t * Series<T>::normal_tail(t);
    const V tail = bell * (ratio - t * ratio);
    return x < T(0) ? tail : T(1) - tail;
  }
};

}  // namespace batchops
