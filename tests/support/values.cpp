#include "support/values.hpp"

#include <ostream>

#include <tessera/comm/launch.hpp>
#include <tessera/testing/difference.hpp>
#include <tessera/testing/samples.hpp>
#include <tessera/testing/shards.hpp>

namespace tessera::test {

Values sample(const detail::Dims& shape, std::uint64_t seed, double low, double high) {
  return testing::sample(shape, seed, low, high);
}

Values integers(const detail::Dims& shape, int low, int high, std::uint64_t seed) {
  return testing::integers(shape, low, high, seed);
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) {
  return out << (verdict ? "no fault" : verdict.fault);
}

Verdict compare(const Values& got, const Values& want, double tolerance) {
  return {detail::checks::difference(got, want, tolerance)};
}

void expect(const Verdict& verdict, std::source_location where) {
  require(verdict.fault.empty(), where.file_name(), ":", where.line(), ": ", verdict.fault);
}

void expect(bool holds, std::source_location where) { expect(Verdict{holds ? "" : "this does not hold"}, where); }

Verdict verdict_of(detail::FunctionRef<void()> check) {
  try {
    check();
  } catch (const Error& error) {
    return {error.what()};
  }
  return {};
}

Verdict fails_with(const std::string& message, int ranks, detail::FunctionRef<void(World&)> body) {
  const Verdict ran = verdict_of([&] { on_ranks(ranks, body); });
  if (ran) return {"there is no error"};
  return {ran.fault.find(message) != std::string::npos ? "" : "the error is: " + ran.fault};
}

detail::ArrayPtr scatter(const Values& values, const detail::Layout& layout, std::uint64_t seed) {
  return detail::checks::scatter(values, layout, seed);
}

Values shard_values(const detail::Array& array) { return detail::checks::shard_values(array); }

Values whole_values(const detail::ArrayPtr& array) {
  const detail::MeshPtr& mesh = array->distribution().mesh;
  if (!mesh) return shard_values(*array);
  const detail::Distribution everywhere(array->shape(), detail::communicator_of(*mesh, "gather").world(),
                                        Broadcast::value);
  return shard_values(*detail::redistribute(array, everywhere, "gather"));
}

}  // namespace tessera::test
