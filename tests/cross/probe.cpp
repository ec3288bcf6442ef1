// Runs the CPU kernels without torch, so that they can be tested on another architecture. Each
// line of input is one request, and is answered by one line of numbers.
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>

#include "cpu/derivatives/kernels.h"
#include "cpu/permutations/kernels.h"
#include "cpu/runtime.h"
#include "plan/derivatives/cache.h"

namespace batchops {

int cpu::thread_count() { return 1; }

void cpu::run_on_threads(int64_t count, int64_t, void (*task)(int64_t, int64_t, void*),
                         void* context) {
  task(0, count, context);
}

namespace {

template <typename T>
std::vector<T> read(std::istream& in, int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) in >> value;
  return values;
}

template <typename T>
void print(const std::vector<T>& values) {
  for (const T value : values) std::cout << std::setprecision(9) << value << ' ';
  std::cout << '\n';
}

// key, first row, rows, n, k
void draw(std::istream& in) {
  const std::vector<int64_t> asked = read<int64_t>(in, 5);
  const Stream stream{&asked[0], asked[2], asked[1], false};
  RandpermPlan plan =
      plan_randperm(stream, {&asked[2], 1}, asked[3], asked[4], IntegerType::kInt64, false);
  std::vector<int64_t> rows(plan.rows * plan.k);
  plan.out = rows.data();
  cpu::randperm(plan);
  print(rows);
}

// key, rows, columns, dim, whether each index of the other dim has its own permutation
void shuffle_counting_matrix(std::istream& in) {
  const std::vector<int64_t> asked = read<int64_t>(in, 5);
  std::vector<int32_t> values(asked[1] * asked[2]);
  std::iota(values.begin(), values.end(), 0);
  const int64_t strides[] = {asked[2], 1}, other = 1 - asked[3];
  const Strided x{
      "x", reinterpret_cast<char*>(values.data()), {&asked[1], 2}, strides, sizeof(int32_t)};
  const Roles roles = plan_roles(x, {&asked[3], 1}, Ints(&other, asked[4]));
  const PermutePlan plan = plan_permute(x, x, roles);
  cpu::WriteQueue writes;
  cpu::queue_shuffle(writes, plan, {&asked[0], plan.groups.size(), 0, false});
  writes.run();
  print(values);
}

// program | samples, inputs, results a sample, parameters; the inputs; then for each parameter its
// rank, shape and values
void differentiate(std::istream& in) {
  std::string program;
  std::getline(in >> std::ws, program, '|');
  const std::vector<int64_t> counts = read<int64_t>(in, 4);
  std::vector<float> inputs = read<float>(in, counts[0] * counts[1]),
                     results(counts[0] * counts[2]);
  cpu::Batch<float> batch{
      counts[0], {{counts[1], inputs.data()}}, {{counts[2], results.data()}}, {}};
  std::vector<std::vector<int64_t>> shapes;
  std::vector<std::vector<float>> values;
  for (int i = 0; i < counts[3]; ++i) {
    const auto& shape = shapes.emplace_back(read<int64_t>(in, read<int64_t>(in, 1)[0]));
    const int64_t columns = shape.size() == 2 ? shape[1] : 1;
    const float* data = values.emplace_back(read<float>(in, shape[0] * columns)).data();
    batch.parameters.push_back({data, shape[0], columns, columns, 1});
  }
  const std::vector<Ints> shape_views(shapes.begin(), shapes.end());
  const auto planned =
      find_plan({}, program, {&counts[1], 1}, shape_views, derivatives::Processor::kCpu);
  cpu::run_plan<float>(planned->plan, batch, {});
  print(results);
}

}  // namespace
}  // namespace batchops

int main() {
  for (std::string line, request; std::getline(std::cin, line);) {
    std::istringstream in(line);
    in >> request;
    if (request == "draw") batchops::draw(in);
    if (request == "shuffle") batchops::shuffle_counting_matrix(in);
    if (request == "differentiate") batchops::differentiate(in);
  }
}
