#include "plan/derivatives/cache.h"

#include <string>
#include <unordered_map>

#include "plan/derivatives/lock.h"
#include "plan/derivatives/planner.h"
#include "plan/derivatives/table_parts.h"

namespace batchops::derivatives {
namespace {

constexpr size_t kMostPlans = 256;

std::unordered_map<std::string, std::shared_ptr<const Planned>> plans;

void append_list(std::string& key, Ints list) {
  const size_t size = list.size();
  key.append(reinterpret_cast<const char*>(&size), sizeof(size));
  key.append(reinterpret_cast<const char*>(list.data()), list.size_bytes());
}

std::vector<bool> flags_of(Ints chosen, size_t count) {
  std::vector<bool> flags(count);
  int64_t previous = -1;
  for (const int64_t index : chosen) {
    require(previous < index && index < std::ssize(flags), "chosen must ascend within [0, ", count,
            "), but is ", chosen);
    flags[previous = index] = true;
  }
  return flags;
}

Plan plan_task(const Task& task, const Problem& problem) {
  const size_t count = problem.parameter_count;
  const std::vector<bool> chosen = flags_of(task.jacobians, count);
  const std::vector<bool> needed = flags_of(task.gradients, problem.input_widths.size() + count);
  if (task.kind == Task::Kind::kDerivatives) return plan_derivatives(problem);
  if (task.kind == Task::Kind::kBackward) return plan_backward(problem, needed);
  if (task.kind == Task::Kind::kParameterJacobian) return plan_parameter_jacobian(problem, chosen);
  return plan_parameter_jacobian_backward(problem, chosen, needed);
}

void add_table_parts(Plan& plan, int64_t wrt_count) {
  for (const Table& table : plan.loads) plan.load_parts.push_back(parts_of(table, wrt_count));
  for (const Table& table : plan.stores) plan.store_parts.push_back(parts_of(table, wrt_count));
  if (plan.prologue) add_table_parts(*plan.prologue, 1);
  if (plan.epilogue) add_table_parts(*plan.epilogue, 1);
}

Planned make_plan(const Task& task, std::string_view text, Ints input_widths,
                  std::span<const Ints> parameter_shapes, Processor processor) {
  Program program = parse_program(text);
  check_shapes(program, input_widths, parameter_shapes);
  Plan plan = plan_task(task, {program, input_widths, int(parameter_shapes.size()), processor});
  if (processor == Processor::kCpu) add_table_parts(plan, program.wrt.size());
  return {std::move(program), std::move(plan)};
}

}  // namespace

std::shared_ptr<const Planned> find_plan(const Task& task, std::string_view text, Ints input_widths,
                                         std::span<const Ints> parameter_shapes,
                                         Processor processor) {
  // The key holds everything that the checks read, so a call that finds a plan has passed them.
  thread_local std::string key;
  const int64_t header[] = {int64_t(task.kind), int64_t(processor), std::ssize(parameter_shapes)};
  key.clear();
  for (const Ints list : {Ints(header), input_widths, task.jacobians, task.gradients}) {
    append_list(key, list);
  }
  for (const Ints shape : parameter_shapes) append_list(key, shape);
  key += text;
  {
    const std::lock_guard lock(shared_state_mutex);
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
  }
  auto planned = std::make_shared<const Planned>(
      make_plan(task, text, input_widths, parameter_shapes, processor));
  const std::lock_guard lock(shared_state_mutex);
  if (plans.size() >= kMostPlans) plans.erase(plans.begin());
  return plans[key] = std::move(planned);
}

}  // namespace batchops::derivatives
