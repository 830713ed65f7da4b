#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// A JSON value, or the start of one that holds others.
struct JsonValue {
  /// A `count` is an integer from 0 that fits `int64_t`.
  enum class Kind { object, array, string, count, null, other };

  Kind kind;
  std::string_view string{};
  std::int64_t count = 0;
};

/// The keys that lead to a value, with an empty one for each array on the way.
using JsonPath = std::span<const std::string>;
using JsonVisitor = FunctionRef<void(JsonPath, const JsonValue&)>;

/// Takes nlohmann's parsing events. Unlike its tree, this sees repeated keys and needs little memory.
class JsonWalker {
 public:
  JsonWalker(std::string_view what, JsonVisitor visit) : what_(what), visit_(visit) {}

  bool null() { return take({Kind::null}); }
  bool boolean(bool /*value*/) { return take({Kind::other}); }
  bool number_integer(std::int64_t /*negative*/) { return take({Kind::other}); }
  bool number_unsigned(std::uint64_t value) {
    const bool fits = value <= std::numeric_limits<std::int64_t>::max();
    return take({fits ? Kind::count : Kind::other, {}, static_cast<std::int64_t>(value)});
  }
  bool number_float(double /*value*/, const std::string& /*digits*/) { return take({Kind::other}); }
  bool string(const std::string& value) { return take({Kind::string, value}); }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return take({Kind::other}); }
  bool start_object(std::size_t /*size*/) { return enter(Kind::object); }
  bool end_object() { return leave(); }
  bool start_array(std::size_t /*size*/) { return enter(Kind::array); }
  bool end_array() { return leave(); }

  bool key(const std::string& name) {
    require(keys_.back().insert(name).second, what_, " has the key \"", name, "\" twice");
    path_.back() = name;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    const std::string_view reason = error.what();
    fail(what_, " is not JSON: ", reason.substr(reason.find(' ') + 1, 200));
  }

 private:
  using Kind = JsonValue::Kind;
  static constexpr std::size_t deepest = 64;

  bool take(const JsonValue& value) {
    visit_(path_, value);
    return true;
  }

  bool enter(Kind kind) {
    require(path_.size() < deepest, what_, " is nested over ", deepest, " deep");
    take({kind});
    path_.emplace_back();
    keys_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    keys_.pop_back();
    return true;
  }

  std::string_view what_;
  JsonVisitor visit_;
  std::vector<std::string> path_;
  std::vector<std::set<std::string>> keys_;
};

/// Visits every value of `json` in order, a container before its content. Errors start with `what`.
inline void walk_json(std::string_view what, std::string_view json, JsonVisitor visit) {
  // The parser would take one for the end, and let anything after it pass.
  require(json.find('\0') == std::string_view::npos, what, " is not JSON: it has a zero byte");
  JsonWalker walker(what, visit);
  nlohmann::json::sax_parse(json.begin(), json.end(), &walker);
}

inline std::string json_string(const std::string& value) {
  try {
    return nlohmann::json(value).dump();
  } catch (const nlohmann::json::exception&) {
    fail("\"", value, "\" is not UTF-8, as names and texts in a safetensors file must be");
  }
}

}  // namespace tessera::detail
