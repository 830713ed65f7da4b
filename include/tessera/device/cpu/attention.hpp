#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>

#include <tessera/core/dtype.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/attention/decode.hpp>
#include <tessera/device/cpu/attention/head.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// No sum depends on the number of threads, except that of a bias which several samples or heads share.
template <>
struct Attention<Cpu> {
  template <FloatDtype T>
  static AttentionStatistics forward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                                     const AttentionMasking<T>& masking, T* y, bool for_backward);

  template <FloatDtype T>
  static void backward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                       const AttentionMasking<T>& masking, const AttentionStatistics& found,
                       const AttentionGradients<T>& gradients);

 private:
  template <class T>
  static std::deque<attention::Head<T>> workers(const attention::Problem<T>& problem, std::int64_t tasks,
                                                bool backward) {
    std::deque<attention::Head<T>> all;
    while (std::ssize(all) < std::min<std::int64_t>(thread_count(), tasks)) all.emplace_back(problem, backward);
    return all;
  }

  /// How backward cuts the batch and the heads into tasks. Tasks that would add to the same part of a bias's gradient
  /// get a copy each, so there are few of those.
  struct Tasks {
    std::int64_t sample_parts;
    std::int64_t head_parts;
    std::int64_t sample_copies = 1;
    std::int64_t head_copies = 1;

    template <class T>
    Tasks(const AttentionShape& shape, const PerScore<T>* bias) : sample_parts(shape.batch), head_parts(shape.heads) {
      if (bias == nullptr) return;
      const std::int64_t threads = thread_count();
      if (bias->samples < shape.batch) sample_copies = sample_parts = std::min(shape.batch, threads);
      if (shape.batch >= 8 * threads) head_parts = 1;
      if (bias->head_stride == 0) head_copies = head_parts = std::min(head_parts, ceil_div(threads, sample_parts));
    }

    [[nodiscard]] std::int64_t count() const { return sample_parts * head_parts; }
    [[nodiscard]] std::int64_t copy_of(std::int64_t task) const {
      return task / head_parts % sample_copies * head_copies + task % head_parts % head_copies;
    }
  };

  /// Adds `count` arrays of `size` elements, which lie `apart`, to the first of them.
  template <class W>
  static void add_up(W* first, std::int64_t count, std::int64_t apart, std::int64_t size) {
    run_streaming<attention::AddOverlay>(attention::Overlay<W>{{first, 0}, 1},
                                         attention::Overlay<const W>{{first + (count > 1 ? apart : 0), apart}, 1},
                                         count - 1, size);
  }
};

template <FloatDtype T>
AttentionStatistics Attention<Cpu>::forward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                                            const AttentionMasking<T>& masking, T* y, bool for_backward) {
  using Found = AttentionStatistics;
  using W = Wide<T>;
  Found found;
  if (for_backward) found = {Found::per_query<Cpu, W>(shape), Found::per_query<Cpu, W>(shape)};
  const attention::Problem<T> problem{shape, x, masking, Found::data<W>(found.log_sums), Found::data<W>(found.largest)};
  if (!for_backward && attention::Decoder<T>::suits(shape)) {
    attention::Decoder<T>(problem).run(y);
    return found;
  }
  const std::int64_t heads = shape.batch * shape.heads;
  const std::int64_t parts = std::min(ceil_div(4 * thread_count() - 3, heads),
                                      ceil_div(shape.queries, 2 * attention::Head<T>::rows_for(shape)));
  auto all = workers(problem, heads * parts, false);
  parallel_tasks(heads * parts, [&](std::int64_t task, int thread) {
    const std::int64_t head = task / parts;
    all[static_cast<std::size_t>(thread)].forward(head / shape.heads, head % shape.heads, task % parts, parts, y);
  });
  return found;
}

template <FloatDtype T>
void Attention<Cpu>::backward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                              const AttentionMasking<T>& masking, const AttentionStatistics& found,
                              const AttentionGradients<T>& gradients) {
  using Found = AttentionStatistics;
  using W = Wide<T>;
  const attention::Problem<T> problem{shape, x, masking, Found::data<W>(found.log_sums), Found::data<W>(found.largest)};
  const Tasks tasks(shape, gradients.dbias != nullptr ? &masking.bias : nullptr);
  auto all = workers(problem, tasks.count(), true);
  const std::int64_t bias_size = gradients.dbias != nullptr ? masking.bias.size() : 0;
  const std::int64_t copies = tasks.sample_copies * tasks.head_copies;
  const Scratch<Cpu, W> dbias(copies * bias_size);
  std::fill_n(dbias.data(), copies * bias_size, W{});

  // A head sums the gradients of its key and value side by side. Those of a group are kept, and added up afterwards.
  const std::int64_t size = shape.keys * shape.depth;
  const bool grouped = shape.group > 1;
  const Scratch<Cpu, W> sums(2 * size * (grouped ? shape.batch * shape.heads : std::ssize(all)));
  const auto write = [&](std::int64_t sample, std::int64_t head, const W* from) {
    for (T* to : std::array{gradients.dx.key, gradients.dx.value}) {
      attention::copy_tokens<T, W>(
          {problem.rows(to, problem.of_key, sample, head), {from, shape.depth}, shape.keys, shape.depth});
      from += size;
    }
  };
  parallel_tasks(tasks.count(), [&](std::int64_t task, int thread) {
    const Range samples = balanced_part({0, shape.batch}, tasks.sample_parts, task / tasks.head_parts);
    const Range heads = balanced_part({0, shape.heads}, tasks.head_parts, task % tasks.head_parts);
    for (std::int64_t sample = samples.begin; sample < samples.end; ++sample) {
      for (std::int64_t head = heads.begin; head < heads.end; ++head) {
        W* own = sums.data() + 2 * size * (grouped ? sample * shape.heads + head : thread);
        std::fill_n(own, 2 * size, W{});
        all[static_cast<std::size_t>(thread)].backward(
            sample, head, gradients, own, own + size,
            bias_size > 0 ? dbias.data() + tasks.copy_of(task) * bias_size : nullptr);
        if (!grouped) write(sample, head, own);
      }
    }
  });
  parallel_tasks(grouped ? shape.batch * shape.key_heads() : 0, [&](std::int64_t head, int /*thread*/) {
    W* first = sums.data() + 2 * size * head * shape.group;
    add_up(first, shape.group, 2 * size, 2 * size);
    write(head / shape.key_heads(), head % shape.key_heads(), first);
  });
  parallel_for(bias_size, 1 << 14, [&](Range part) {
    add_up(dbias.data() + part.begin, copies, bias_size, part.size());
    attention::copy_tokens<T, W>({{gradients.dbias + part.begin, 0}, {dbias.data() + part.begin, 0}, 1, part.size()});
  });
}

TESSERA_COMPILE_ONCE(Attention<Cpu>::forward)
TESSERA_COMPILE_ONCE(Attention<Cpu>::backward)

}  // namespace tessera::detail
