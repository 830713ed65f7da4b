#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/autograd/loss_terms.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/op/kernels.hpp>

// The whole batch's loss is the sum of n_i L_i over the sum of n_i, where micro-batch i has the mean loss L_i over n_i
// labels. The n_i become known one by one, and on a GPU only there. So backward i starts from n_i / Z, where Z is a
// guess at their sum, and when the guess changes, the gradients so far are scaled to match. With equal counts the first
// guess holds, and nothing is scaled.

namespace tessera::detail {

/// The places of the numbers that `MicroBatchWeights` keeps on the device.
struct WeightNumber {
  enum : std::size_t { guess, total, seed, correction, loss, count };
};

/// Takes in one micro-batch's weight and loss.
template <class T>
struct WeighLoss {
  double* numbers;
  double* weight;
  const T* loss;
  T* mean_loss;
  double micro_batches;
  bool is_last;
  bool may_correct;

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    double& total = numbers[WeightNumber::total];
    double& guess = numbers[WeightNumber::guess];
    // Without any labels, a penalty on the parameters still counts once.
    const double own = is_last && total + *weight == 0 ? 1 : *weight;
    total += own;
    if (own != 0) numbers[WeightNumber::loss] += own * widen(*loss);
    if (is_last) *mean_loss = convert<T>(numbers[WeightNumber::loss] / total);

    const double before = guess;
    if (guess == 0) guess = micro_batches * own;
    if (may_correct && (is_last || total > guess)) guess = total;
    numbers[WeightNumber::seed] = own != 0 ? own / guess : 0;
    numbers[WeightNumber::correction] = !may_correct ? guess / total : before != 0 ? before / guess : 1;
  }
};

struct ZeroIfWeightless {
  unsigned char* bytes;
  const double* weight;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    if (*weight == 0) bytes[i] = 0;
  }
};

struct TimesMagnitude {
  TESSERA_HOST_DEVICE double operator()(double count, double divisor) const { return count * std::fabs(divisor); }
};

/// Judges a table with a row for each micro-batch: its weight, then the count of each term.
struct CountsJudge {
  List<LossTerm> terms;
  std::size_t rows;

  void operator()(const void* table) const {
    const auto at = [&](std::size_t row, std::size_t column) {
      return static_cast<const double*>(table)[row * (terms.size() + 1) + column];
    };
    for (std::size_t k = 1; k <= terms.size(); ++k) {
      double weights = 0;
      double counts = 0;
      bool is_constant = true;
      for (std::size_t i = 0; i < rows; ++i) {
        weights += at(i, 0);
        counts += at(i, k);
        is_constant = is_constant && at(i, k) == at(0, k);
      }
      bool follows = !terms[k - 1].is_bent;
      for (std::size_t i = 0; i < rows; ++i)
        follows = follows && !(std::abs(at(i, k) * weights - at(i, 0) * counts) > 1e-6 * weights * counts);
      if (follows || (is_constant && (terms[k - 1].is_bent || !terms[k - 1].reads_data))) continue;
      List<double> own;
      List<double> others;
      for (std::size_t i = 0; i < rows; ++i) {
        own.push_back(at(i, k));
        others.push_back(at(i, 0));
      }
      fail("micro-batches: a term of the loss averages over ", list_text(own), " values",
           terms[k - 1].is_bent ? " within a nonlinear function" : text(" and another over ", list_text(others)),
           ", so no weights give the whole batch's loss", remedy);
    }
  }

  static constexpr const char* remedy = ". Pass optim::weighted({...}) in place of the number of micro-batches";
};

/// The weight of each micro-batch of a step: the one given, or else the count of its loss's first mean.
template <class D>
class MicroBatchWeights {
 public:
  /// `given` is empty, or has `count` weights.
  MicroBatchWeights(int count, std::span<const double> given)
      : count_(count), given_(given), weights_(Numbers::empty({count})) {
    zero(numbers_);
    double total = 0;
    for (const double weight : given) {
      total += weight;
    }
    map_elements(Constant<double>{total}, slot(numbers_, WeightNumber::guess));
  }

  /// Takes the next micro-batch's loss, of dtype `T`. With `may_correct`, `correction()` is then due on the gradients
  /// of the earlier ones; without it, on all of them after the last.
  template <class T>
  void add(const Variable& loss, bool may_correct) {
    const int index = taken_++;
    if (index == 0) mean_loss_ = make_array(loss.array->layout);
    require(loss.array->layout.same_as(mean_loss_->layout),
            "micro-batches: their losses lie on different placements. Compute all on the last stage");
    const Strided<D, double*> weight = slot(weights_, index);
    map_elements(Constant<double>{given_.empty() ? 1 : given_[static_cast<std::size_t>(index)]}, weight);
    if (given_.empty() && loss.node) read_terms(*loss.node, weight);
    if (mean_loss_->count() == 0) return;
    D::for_each(1, WeighLoss<T>{numbers_.data(), weight.raw().first, static_cast<const T*>(loss.array->data()),
                                static_cast<T*>(mean_loss_->data()), static_cast<double>(count_), taken_ == count_,
                                may_correct && given_.empty()});
  }

  ///@{
  /// In the device's memory, on the ranks that hold the loss.
  [[nodiscard]] const double* seed() const { return numbers_.data() + WeightNumber::seed; }
  [[nodiscard]] const double* correction() const { return numbers_.data() + WeightNumber::correction; }
  ///@}
  [[nodiscard]] const ArrayPtr& mean_loss() const { return mean_loss_; }

  /// Clears a scalar's gradient if the last micro-batch taken weighs nothing. A mean over no labels is 0 / 0, and a
  /// seed of 0 does not keep that NaN from the gradients.
  void clear_if_weightless(const Array& gradient) const {
    if (mean_loss_->count() == 0 || gradient.count() == 0) return;
    const Elements& elements = gradient.elements();
    if (elements.device == D::name)
      return D::for_each(static_cast<std::int64_t>(elements.bytes(1)),
                         ZeroIfWeightless{static_cast<unsigned char*>(gradient.data()), seed()});
    double weight = 1;
    doubles().download({1}, {&weight, {1}}, {seed(), {1}});
    if (weight == 0) elements.zero(gradient.data(), 1);
  }

  /// After the last `add`, outside any pipeline: fails unless one weight suits all the terms of a micro-batch's loss.
  /// Where ranks have counts of their own and their gradients have met, it must suit all of `ranks` too.
  void check(const Mesh& ranks, bool gradients_met) const {
    if (terms_.empty()) return;
    List<LossTerm> kinds(terms_[0].size());
    const bool compares_ranks = per_rank_ && gradients_met && ranks.has_self();
    if (compares_ranks) kinds.push_back({.divisors = {}, .reads_data = true});
    auto table = Shard<D, double, Contiguous<2>>::empty({count_, kinds.size() + 1});
    const auto column = [&](std::size_t k) { return table.view().narrow(1, static_cast<std::int64_t>(k), 1); };
    map_elements(Constant<double>{1}, table);
    copy_into(column(0), weights_.view().unsqueeze(axis_bit(1)));
    for (std::size_t i = 0; i < terms_.size(); ++i) {
      for (std::size_t k = 0; k < terms_[i].size(); ++k) {
        multiply(column(k + 1).narrow(0, static_cast<std::int64_t>(i), 1), terms_[i][k]);
        kinds[k].is_bent = kinds[k].is_bent || terms_[i][k].is_bent;
        kinds[k].reads_data = kinds[k].reads_data || terms_[i][k].reads_data;
      }
    }
    if (compares_ranks) {
      Numbers pooled = Numbers::empty({count_});
      const Segment whole{weights_.data(), pooled.data(), count_};
      communicator_of(ranks, op).all_reduce(ranks.group(), {Collective::metadata, op, &doubles(), {count_}},
                                            {&whole, 1});
      copy_into(column(kinds.size()), pooled.view().unsqueeze(axis_bit(1)));
    }
    if (mean_loss_->count() > 0)
      D::read_later(table.data(), doubles().bytes(table.size()), CountsJudge{std::move(kinds), terms_.size()});
  }

 private:
  using Numbers = Shard<D, double, Contiguous<1>>;
  static constexpr std::string_view op = "micro-batches";

  static const Elements& doubles() { return elements_of<D, double>; }

  static Strided<D, double*> slot(Numbers& numbers, std::int64_t index) { return numbers.view().narrow(0, index, 1); }

  /// Whether a count lies on other ranks than the loss.
  [[nodiscard]] bool is_remote(const MeanCount& count) const {
    const MeshPtr& mesh = mean_loss_->distribution().mesh;
    return count.measured && mesh && count.measured->distribution().mesh && count.measured->distribution().mesh != mesh;
  }

  /// The weight is the count of the first mean over data. A pipeline cannot fetch one from another stage meanwhile.
  void read_terms(const Node& loss, const Strided<D, double*>& weight) {
    const LossTerms found(loss);
    per_rank_ = per_rank_ || found.is_per_rank();
    const List<LossTerm>& terms = terms_.push_back(found.list());
    require(terms.size() == terms_[0].size(), "micro-batches: the first loss adds up ", terms_[0].size(),
            " means or sums and loss ", terms_.size() - 1, " adds up ", terms.size(),
            ", so no weights give the whole batch's loss", CountsJudge::remedy);
    const auto rank = [&](const LossTerm& term) {
      bool serves = !term.is_bent;
      for (const MeanCount& divisor : term.divisors)
        serves = serves && !(is_remote(divisor) && current<Confinement>() != nullptr);
      return serves ? 1 + (term.reads_data ? 2 : 0) + (term.divisors.empty() ? 0 : 1) : 0;
    };
    const LossTerm* lead = terms.begin();
    for (const LossTerm& term : terms)
      if (rank(term) > rank(*lead)) lead = &term;
    if (lead != terms.end() && rank(*lead) > 0) multiply(weight, *lead);
  }

  /// Multiplies `number` by the term's count.
  void multiply(const Strided<D, double*>& number, const LossTerm& term) const {
    for (const MeanCount& divisor : term.divisors) {
      double known = divisor.known;
      ArrayPtr measured = divisor.measured;
      if (is_remote(divisor)) {
        require(!measured->distribution().mesh->is_stand_in(),
                "micro-batches: interleaved stages cannot fetch the count of a mean from an earlier chunk",
                CountsJudge::remedy);
        const MeshPtr& mesh = mean_loss_->distribution().mesh;
        measured = convert_array(measured, measured->layout.with(Distribution{{}, mesh, {{}, mesh->axes()}}), op);
      }
      Numbers here = Numbers::empty({1});
      if (measured && measured->count() > 0 && measured->elements().device == D::name) {
        doubles().copy({1}, {here.data(), {1}}, {measured->data(), {1}});
      } else {
        if (measured && measured->count() > 0)
          measured->elements().download({1}, {&known, {1}}, {measured->data(), {1}});
        map_elements(Constant<double>{known}, here);
      }
      map_elements(TimesMagnitude{}, number, number, here);
    }
  }

  int count_;
  std::span<const double> given_;
  int taken_ = 0;
  bool per_rank_ = false;
  List<List<LossTerm>> terms_;
  Numbers weights_;
  Numbers numbers_ = Numbers::empty({std::size_t{WeightNumber::count}});
  ArrayPtr mean_loss_;
};

}  // namespace tessera::detail
