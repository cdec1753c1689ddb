#include "cpu/matmul/schedule.h"

#include <algorithm>

namespace stretto::cpu {
namespace {

// A task's partial sums then stay in the level 3 cache.
constexpr int64_t kMostTaskRows = 3072;
// Packing a weight costs about what multiplying it by this many rows does in float32.
constexpr double kRowsPerPacking = 8;
// A wave takes long enough to make the wait at its end negligible.
constexpr int64_t kLeastWaveBytes = 2 << 20;

/// The size of the tasks.
struct Cut {
  int64_t groups;
  int64_t cols;
};

class Cutter {
 public:
  Cutter(const Problem& problem, const MatmulKernel& kernel, std::span<const Segment> groups)
      : problem_(problem), kernel_(kernel), groups_(groups) {}

  /// Calls visit(task) for the tasks of some groups. Those of one matrix's rows follow each other.
  template <class Visit>
  void for_each_task(Range groups, Cut cut, Visit visit) const {
    for (Range run{groups.begin, 0}; run.end() < groups.end();) {
      run = {run.end(), 1};
      while (run.end() < groups.end() && groups_[run.end()].matrix == groups_[run.begin].matrix) ++run.count;
      const int64_t height = even_block(run.count, cut.groups, 1);
      for (int64_t down = 0; down < run.blocks(height); ++down) {
        for (size_t output = 0; output < problem_.outputs(); ++output) {
          const Range all{0, problem_.weights[output].outputs};
          const int64_t width = even_block(all.count, cut.cols, kernel_.width);
          for (int64_t across = 0; across < all.blocks(width); ++across)
            visit(Schedule::Task{run.block(down, height), output, all.block(across, width)});
        }
      }
    }
  }

  /// Makes tasks smaller, in the cheapest way first, until there are `wanted`.
  [[nodiscard]] Cut shrink(Range groups, Cut cut, int64_t least_groups, int64_t wanted) const {
    const auto too_few = [&](int64_t least) {
      int64_t count = 0;
      for_each_task(groups, cut, [&](const Schedule::Task& /*task*/) { ++count; });
      return count < least;
    };
    cut.groups = std::min(cut.groups, groups.count);
    while (cut.groups >= 2 * least_groups && too_few(wanted)) cut.groups = ceil_div(cut.groups, 2);
    while (cut.cols > kernel_.width && too_few(wanted)) cut.cols -= kernel_.width;
    while (cut.groups >= 4 && too_few(wanted / 2)) cut.groups = ceil_div(cut.groups, 2);
    return cut;
  }

  /// Halves the last tasks, and the last of those again, so that threads finish together.
  void taper(std::vector<Schedule::Task>& tasks, int64_t first, int threads) const {
    for (int round = 0; round < 2 && threads > 1; ++round) {
      const auto begin = tasks.end() - std::min<int64_t>(threads, std::ssize(tasks) - first);
      const std::vector<Schedule::Task> last(begin, tasks.end());
      tasks.erase(begin, tasks.end());
      for (Schedule::Task task : last) {
        const Range all = task.cols;
        const int64_t half = ceil_div(all.blocks(kernel_.width), 2) * kernel_.width;
        for (int64_t i = 0; i < all.blocks(half); ++i) {
          task.cols = all.block(i, half);
          tasks.push_back(task);
        }
      }
    }
  }

 private:
  const Problem& problem_;
  const MatmulKernel& kernel_;
  std::span<const Segment> groups_;
};

}  // namespace

Schedule::Schedule(const Problem& problem, const MatmulKernel& kernel, Costs costs, const Target& target) {
  for (const Tap& tap : problem.taps) reach = std::max(reach, tap.shift);
  for (const auto& [rows, matrix] : problem.segments) {
    const int64_t size = even_block(rows.count, kernel.group_rows, kernel.tile_rows);
    for (int64_t i = 0; i < rows.blocks(size); ++i) groups.push_back({rows.block(i, size), matrix});
  }
  const Range all{0, std::ssize(groups)};
  const int64_t task_groups = kMostTaskRows / kernel.group_rows;
  // With this many, packing the weights takes under 2% of a task.
  const auto least_rows =
      static_cast<int64_t>(64 * kRowsPerPacking * (costs.packs_weights ? kernel.rate : 1));
  const int64_t least_groups = least_rows / kernel.group_rows;
  int64_t wave_groups = all.count;
  if (costs.row_bytes > 0) {
    const int64_t rows = std::max(kLeastWaveBytes * target.threads / costs.row_bytes, 8 * reach);
    wave_groups = std::max(task_groups * ceil_div(target.threads, 8), rows / kernel.group_rows);
  }
  wave_groups = even_block(all.count, wave_groups, 1);

  // Under half the cache, since the next block arrives before this one is done; but more of a small one,
  // where the rows would otherwise be read again too often. AMX needs the width more than the room.
  constexpr int64_t kLeastBytes = 320 << 10;
  const int64_t most_bytes = target.cache_bytes * 10 / 16;
  const int64_t bytes =
      kernel.on_tiles ? most_bytes : std::clamp(kLeastBytes, target.cache_bytes * 9 / 16, most_bytes);
  int64_t widest = 0;
  for (const Weights& weights : problem.weights) widest = std::max(widest, weights.outputs);
  const int64_t cols = std::min(bytes / costs.column_bytes, round_up(widest, kernel.width));

  const Cutter cutter(problem, kernel, groups);
  for (int64_t index = 0; index < all.blocks(wave_groups); ++index) {
    const Range own = all.block(index, wave_groups);
    const int64_t first = std::ssize(tasks);
    const Cut cut = cutter.shrink(own, {task_groups, cols}, least_groups, target.wanted_tasks());
    cutter.for_each_task(own, cut, [&](const Task& task) {
      tasks.push_back(task);
      most_task_groups = std::max(most_task_groups, task.groups.count);
      most_task_cols = std::max(most_task_cols, task.cols.count);
    });
    cutter.taper(tasks, first, target.threads);
    const int64_t begin = groups[own.begin].rows.begin;
    const Range rows{begin, groups[own.end() - 1].rows.end() + reach - begin};
    waves.push_back({own, rows, {first, std::ssize(tasks) - first}});
    most_wave_rows = std::max(most_wave_rows, rows.count);
  }
}

Segment Schedule::rows_to_pack(const Wave& wave, int64_t group) const {
  Segment part = groups[group];
  if (group + 1 == wave.groups.end() || groups[group + 1].rows.begin > part.rows.end())
    part.rows.count += reach;
  return part;
}

}  // namespace stretto::cpu
