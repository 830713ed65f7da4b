#include "support/reference.hpp"

#include <fstream>
#include <mutex>
#include <sstream>

namespace tessera::test {
namespace {

using detail::text;

/// The name of entry `index` of an `Outcome`.
std::string output_name(const std::string& name, std::size_t index) {
  return index == 0 ? name + ".y" : text(name, ".dx", index - 1);
}

Verdict agree(const std::string& name, const Computation& computation, const Outcome& got, const Outcome& want,
              double tolerance) {
  for (std::size_t i = 0; i < got.size(); ++i) {
    Verdict verdict{got[i].has_value() == want[i].has_value() ? "" : (got[i] ? "not wanted" : "missing")};
    if (got[i] && want[i]) verdict = compare(*got[i], *want[i], tolerance);
    if (!verdict)
      return {text(output_name(name, i), " from ", computation.operands[0].elements->dtype, ": ", verdict.fault)};
  }
  return {};
}

}  // namespace

Reference::Reference(const std::string& topic) {
  const std::string path = text(TESSERA_TEST_DIR, "/reference/", topic, ".txt");
  std::ifstream file(path);
  require(file.is_open(), "cannot open ", path);
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    std::istringstream words(line);
    std::string name;
    words >> name;
    Values& values = tensors_[name];
    std::string word;
    while (words >> word && word != ":") values.shape.push_back(std::stoll(word));
    while (words >> word) values.data.push_back(std::stod(word));
    require(std::ssize(values.data) == values.shape.product(), path, ": ", name, " has ", values.data.size(),
            " values for ", values.shape);
  }
}

const Reference& reference(const std::string& topic) {
  static std::mutex mutex;
  static std::map<std::string, Reference> topics;
  const std::scoped_lock lock(mutex);
  return topics.try_emplace(topic, topic).first->second;
}

const Values& Reference::operator[](const std::string& name) const {
  require(contains(name), "the reference file has no tensor ", name);
  return tensors_.find(name)->second;
}

std::vector<Values> Reference::operands(const std::string& name) const {
  std::vector<Values> values{(*this)[name + ".x0"]};
  while (contains(text(name, ".x", values.size()))) values.push_back((*this)[text(name, ".x", values.size())]);
  return values;
}

Verdict Reference::check(const std::string& name, const Computation& computation, double tolerance) const {
  Outcome want;
  for (std::size_t i = 0; i <= computation.operands.size(); ++i) {
    const std::string tensor = output_name(name, i);
    want.push_back(contains(tensor) ? std::optional((*this)[tensor]) : std::nullopt);
  }
  const Verdict on_two = agree(name, computation, run(name, computation, 2), want, tolerance);
  return on_two ? agree(name, computation, run(name, computation, 3), want, tolerance) : on_two;
}

Verdict Reference::check_against(const std::string& name, const Computation& computation, const Computation& baseline,
                                 double tolerance) const {
  return agree(name, computation, run(name, computation, 2), run(name, baseline, 2), tolerance);
}

Outcome Reference::run(const std::string& name, const Computation& computation, int ranks) const {
  const std::vector<Values> values = operands(name);
  Trial trial = trial_of(computation, values);
  if (contains(name + ".dy")) trial.upstream = &(*this)[name + ".dy"];
  return test::run_trials(computation, Grid::for_operands(computation, ranks), {trial})[0];
}

}  // namespace tessera::test
