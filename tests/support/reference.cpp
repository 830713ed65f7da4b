#include "support/reference.hpp"

#include <fstream>
#include <sstream>

namespace tessera::test {

using detail::text;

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
  const std::vector<Values> values = operands(name);
  Trial trial = trial_of(computation, values);
  if (contains(name + ".dy")) trial.upstream = &(*this)[name + ".dy"];
  for (const int ranks : {2, 3}) {
    const Grid grid = Grid::for_operands(computation, ranks);
    const Outcome got = run_trials(computation, grid, {trial})[0];
    for (std::size_t i = 0; i < got.size(); ++i) {
      const std::string tensor = i == 0 ? name + ".y" : text(name, ".dx", i - 1);
      Verdict verdict{got[i].has_value() == contains(tensor) ? "" : "only one of PyTorch and Tessera gives it"};
      if (verdict && got[i]) verdict = compare(*got[i], (*this)[tensor], tolerance);
      if (!verdict) return {text(tensor, ": ", verdict.fault, "; from ", describe(trial, grid))};
    }
  }
  return {};
}

}  // namespace tessera::test
