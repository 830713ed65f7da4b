#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/tensors.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/optim/state.hpp>

// How each kind of thing in a checkpoint becomes named tensors and named texts, and comes back.

namespace tessera {
namespace detail {

template <class T>
concept RunValue = std::is_arithmetic_v<T> || std::same_as<T, std::string>;

}  // namespace detail

namespace io {

/// An object with state for a checkpoint, such as a loader. `state_dict()` gives a map from names to numbers or to
/// strings, and `load_state_dict` takes one with the same names; it may throw to refuse it. Neither communicates.
/// A file may lack the names in a static list `optional_state`, which then keep their present values.
template <class T>
concept Stateful = requires(T& object) {
  requires detail::RunValue<typename std::remove_cvref_t<decltype(object.state_dict())>::mapped_type>;
  object.load_state_dict(object.state_dict());
};

}  // namespace io

namespace detail {

/// A number becomes the shortest text that reads back as the same value.
template <RunValue T>
std::string run_value_text(const T& value) {
  if constexpr (std::same_as<T, std::string>) {
    return value;
  } else if constexpr (std::same_as<T, bool>) {
    return value ? "true" : "false";
  } else {
    std::array<char, 64> digits{};
    return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
  }
}

template <RunValue T>
void parse_run_value(const std::string& name, std::string_view written, T& value) {
  bool fits = true;
  if constexpr (std::same_as<T, std::string>) {
    value = written;
  } else if constexpr (std::same_as<T, bool>) {
    fits = written == "true" || written == "false";
    value = written == "true";
  } else {
    const char* first = written.data();
    const auto [end, error] = std::from_chars(first, first + written.size(), value);
    fits = error == std::errc() && end == first + written.size();
  }
  require(fits, name, " is \"", written, "\" in the file, which its type here cannot hold");
}

/// A parameter group of an optimizer.
struct RunGroup {
  std::string optimizer;
  std::string prefix;  ///< Of its options' names, such as "optimizer.groups.1.".
  std::vector<StateTensor> tensors;
};

/// What the parts of a run hold at one moment.
struct RunState {
  std::vector<NamedVariable> tensors;
  std::vector<std::pair<std::string, StateTensor>> optimizer_tensors;  ///< Each with the name of its optimizer.
  std::vector<RunGroup> groups;
  io::Metadata values;
  std::vector<std::string> optional_values;  ///< Those that a file may lack.

  template <RunValue T>
  void add_value(const std::string& name, const T& value) {
    require(values.emplace(name, run_value_text(value)).second, "the name \"", name,
            "\" is taken. Give each value its own");
  }
};

struct RunPart {
  std::function<void(RunState&)> report;
  /// Takes its own from a set of values with all the names that it reports. Tensors are filled in place instead.
  std::function<void(const io::Metadata&)> assign = [](const io::Metadata&) {};
};

template <HoldsTensors Holder>
RunPart run_part(const std::string& name, Holder& holder) {
  return {[name, &holder](RunState& state) { list_tensors(state.tensors, name, holder); }};
}

template <RunValue T>
  requires(!std::is_const_v<T>)
RunPart run_part(const std::string& name, T& value) {
  return {[name, &value](RunState& state) { state.add_value(name, value); },
          [name, &value](const io::Metadata& values) { parse_run_value(name, values.at(name), value); }};
}

template <io::Stateful T>
RunPart run_part(const std::string& name, T& object) {
  return {[prefix = name + '.', &object](RunState& state) {
            for (const auto& [key, value] : object.state_dict()) state.add_value(prefix + key, value);
            if constexpr (requires { T::optional_state; })
              for (const std::string_view key : T::optional_state) state.optional_values.push_back(text(prefix, key));
          },
          [prefix = name + '.', &object](const io::Metadata& values) {
            auto state = object.state_dict();
            for (auto& [key, value] : state) parse_run_value(prefix + key, values.at(prefix + key), value);
            object.load_state_dict(state);
          }};
}

template <class T>
  requires requires(T& optimizer) {
    { state_of(optimizer) } -> std::same_as<OptimizerState>;
  }
RunPart run_part(const std::string& name, T& optimizer) {
  return {[name, &optimizer](RunState& state) {
            const OptimizerState own = state_of(optimizer);
            for (const StateTensor& each : own.tensors) state.optimizer_tensors.emplace_back(name, each);
            for (std::size_t i = 0, begin = 0; i < own.group_ends.size(); begin = own.group_ends[i++])
              state.groups.push_back({name,
                                      text(name, ".groups.", i, "."),
                                      {own.tensors.begin() + begin, own.tensors.begin() + own.group_ends[i]}});
            for (const StateNumber& each : own.numbers)
              std::visit([&](auto* value) { state.add_value(text(name, ".", each.name), *value); }, each.value);
          },
          [name, &optimizer](const io::Metadata& values) {
            for (const StateNumber& each : state_of(optimizer).numbers) {
              const std::string key = text(name, ".", each.name);
              std::visit([&](auto* value) { parse_run_value(key, values.at(key), *value); }, each.value);
            }
          }};
}

/// The launch's random numbers. Every rank calls this, since each counts its own `Local` draws. On another number of
/// ranks all go on from the largest count, so that none repeats a draw.
inline RunPart random_run_part(const AllRanks& all) {
  RankContext& context = *current<RankContext>();
  std::vector<std::int64_t> counts(static_cast<std::size_t>(context.ranks));
  counts[static_cast<std::size_t>(context.rank)] = static_cast<std::int64_t>(context.local_draws);
  all.maximise(counts);
  std::string listed;
  for (const std::int64_t count : counts) listed += text(listed.empty() ? "" : " ", count);

  return {[&context, listed](RunState& state) {
            state.add_value("rng.seed", context.seed);
            state.add_value("rng.global_draws", context.global_draws);
            state.add_value("rng.local_draws", listed);
          },
          [&context](const io::Metadata& values) {
            parse_run_value("rng.seed", values.at("rng.seed"), context.seed);
            parse_run_value("rng.global_draws", values.at("rng.global_draws"), context.global_draws);
            const std::string_view written = values.at("rng.local_draws");
            std::vector<std::uint64_t> saved;
            for (std::size_t begin = 0, end = 0; begin <= written.size(); begin = end + 1) {
              end = std::min(written.find(' ', begin), written.size());
              parse_run_value("rng.local_draws", written.substr(begin, end - begin), saved.emplace_back());
            }
            context.local_draws = std::ssize(saved) == context.ranks ? saved[static_cast<std::size_t>(context.rank)]
                                                                     : *std::max_element(saved.begin(), saved.end());
          }};
}

}  // namespace detail
}  // namespace tessera
