#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/trials.hpp"

// Values from PyTorch. tests/reference/<topic>.py writes <topic>.txt; writer.py there describes the format.
//
//     const Reference torch("products");
//     CHECK(torch.check("matmul", on<X, W>([](auto x, auto w) { return matmul(x, w); })));
//     const X x = make_tensor<X>(world.placement(), torch["matmul.x0"]);  // Any tensor type, on any placement.

namespace tessera::test {

class Reference {
 public:
  explicit Reference(const std::string& topic);

  /// Throws if the file has no such tensor.
  [[nodiscard]] const Values& operator[](const std::string& name) const;
  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// The operands of a case that the script wrote with `case`.
  [[nodiscard]] std::vector<Values> operands(const std::string& name) const;

  /// Compares the result and all gradients of a case, on 2 and on 3 ranks along each mesh axis. The files hold ten
  /// digits, and the default tolerance suits `double`.
  Verdict check(const std::string& name, const Computation& computation, double tolerance = 1e-9) const;

  /// Compares two computations, such as one function in two dtypes, on the operands of a case and on 2 ranks.
  Verdict check_against(const std::string& name, const Computation& computation, const Computation& baseline,
                        double tolerance) const;

 private:
  [[nodiscard]] Outcome run(const std::string& name, const Computation& computation, int ranks) const;

  std::map<std::string, Values, std::less<>> tensors_;
};

/// The values of a topic, which are read once.
const Reference& reference(const std::string& topic);

}  // namespace tessera::test
