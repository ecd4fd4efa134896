#pragma once

#include <torch/csrc/autograd/profiler_legacy.h>

#include <algorithm>

namespace autoremat {

/// The most tensor memory on `device` that `action()` holds above what was held when it began.
template <typename Action>
int64_t measure_peak_bytes(Action&& action, c10::Device device = c10::kCPU) {
  namespace profiler = torch::autograd::profiler;
  std::vector<const profiler::LegacyEvent*> events;
  int64_t held = 0, peak = 0;
  auto add_up = [&](const profiler::thread_event_lists& threads) {
    for (const auto& thread : threads) {
      for (const auto& event : thread) events.push_back(&event);
    }
    std::ranges::stable_sort(events, {}, &profiler::LegacyEvent::cpuUs);
    for (const auto* event : events) {
      held += device.is_cpu() ? event->cpuMemoryUsage() : event->cudaMemoryUsage();
      peak = std::max(peak, held);
    }
  };
  {
    const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::CPU,
                                                       /*report_input_shapes=*/false,
                                                       /*profile_memory=*/true);
    const profiler::TLSLegacyProfilerGuard profiling(config, add_up);
    action();
  }
  return peak;
}

}  // namespace autoremat
