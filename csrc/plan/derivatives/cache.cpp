#include "plan/derivatives/cache.h"

#include <mutex>
#include <string>
#include <unordered_map>

#include "plan/derivatives/planner.h"

namespace batchops::derivatives {
namespace {

constexpr size_t kMostPlans = 256;

std::mutex plans_mutex;
std::unordered_map<std::string, std::shared_ptr<const Planned>> plans;

void append_list(std::string& key, Ints list) {
  const size_t size = list.size();
  key.append(reinterpret_cast<const char*>(&size), sizeof(size));
  key.append(reinterpret_cast<const char*>(list.data()), list.size_bytes());
}

Planned make_plan(Task task, std::string_view text, Ints input_widths,
                  std::span<const Ints> parameter_shapes, Ints chosen) {
  Planned planned{parse_program(text), {}};
  check_shapes(planned.program, input_widths, parameter_shapes);
  std::vector<bool> needed(parameter_shapes.size() +
                           (task == Task::kBackward ? input_widths.size() : 0));
  int64_t previous = -1;
  for (const int64_t index : chosen) {
    require(previous < index && index < std::ssize(needed), "chosen must ascend within [0, ",
            needed.size(), "), but is ", chosen);
    needed[previous = index] = true;
  }
  if (task == Task::kDerivatives) {
    planned.plan = plan_derivatives(planned.program, input_widths);
  } else if (task == Task::kBackward) {
    planned.plan = plan_backward(planned.program, input_widths, needed);
  } else {
    planned.plan = plan_parameter_jacobian(planned.program, input_widths, needed);
  }
  return planned;
}

}  // namespace

std::shared_ptr<const Planned> find_plan(Task task, std::string_view text, Ints input_widths,
                                         std::span<const Ints> parameter_shapes, Ints chosen) {
  // The key holds everything that the checks read, so a call that finds a plan has passed them.
  thread_local std::string key;
  const int64_t header[] = {int64_t(task), std::ssize(parameter_shapes)};
  key.clear();
  for (const Ints list : {Ints(header), input_widths, chosen}) append_list(key, list);
  for (const Ints shape : parameter_shapes) append_list(key, shape);
  key += text;
  {
    const std::lock_guard lock(plans_mutex);
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
  }
  auto planned = std::make_shared<const Planned>(
      make_plan(task, text, input_widths, parameter_shapes, chosen));
  const std::lock_guard lock(plans_mutex);
  if (plans.size() >= kMostPlans) plans.erase(plans.begin());
  return plans[key] = std::move(planned);
}

}  // namespace batchops::derivatives
