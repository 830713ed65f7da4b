#pragma once

#include <cstddef>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>

namespace tessera::detail {

/// The gradients that have reached one tensor. A sum of 16-bit terms is rounded only once, when it is used: a second
/// term waits beside the first, and from the third on the sum is kept in `float`.
class GradientSum {
 public:
  GradientSum() = default;
  GradientSum(std::nullptr_t) {}
  GradientSum(ArrayPtr only) : sum_(std::move(only)) {}

  explicit operator bool() const { return sum_ != nullptr; }
  /// There must be a sum.
  [[nodiscard]] const MeshSbp& sbp() const { return sum_->distribution().sbp; }

  /// It may keep `term` itself, and overwrites it only if nothing else can see it.
  [[gnu::noinline]] void add(ArrayPtr term) {
    if (!sum_) {
      sum_ = std::move(term);
    } else if (second_ || narrow_ != nullptr) {
      term->elements().add_to_wide(unrounded().data(), term->data(), term->count());
    } else {
      sum_ = convert_array(std::move(sum_), term->layout, "backward");  // An optimizer may have reduced it.
      if (term->elements().wide != nullptr) {
        second_ = std::move(term);
      } else {
        sum_ = add_arrays(sum_, term);
      }
    }
  }

  /// The array into which an op may add its term, which has `layout`, or null if `add` must get the term. It is of the
  /// term's dtype, or `float` for a 16-bit one. A second 16-bit term is added to the first only if it `is_last`.
  [[gnu::noinline]] const Array* target_for(const Layout& layout, bool is_last) {
    if (!sum_ || !sum_->layout.same_as(layout)) return nullptr;
    if (second_ || narrow_ != nullptr) return &unrounded();
    return (layout.elements->wide == nullptr || is_last) && is_unique(sum_) ? sum_.get() : nullptr;
  }

  /// Copies what shares its memory with something else.
  [[gnu::noinline]] void unshare() {
    for (ArrayPtr* held : {&sum_, &second_})
      if (*held && !is_unique(*held)) *held = copy_of(**held);
  }

  /// The sum as one array of the terms' dtype, or null. The caller may replace it.
  [[gnu::noinline]] ArrayPtr& rounded() {
    if (second_) sum_ = add_arrays(sum_, std::exchange(second_, nullptr));
    if (narrow_ == nullptr) return sum_;
    const ArrayPtr wide = std::exchange(sum_, make_array(sum_->layout.with(*narrow_)));
    std::exchange(narrow_, nullptr)->round_from_wide(sum_->data(), wide->data(), sum_->count());
    return sum_;
  }

  /// `rounded()`, which leaves this empty.
  [[nodiscard]] ArrayPtr take() { return std::move(rounded()); }
  /// `rounded()`, which leaves this as it is.
  [[nodiscard]] ArrayPtr value() const { return GradientSum(*this).take(); }

  /// The sum as one array of at least `float`. There must be one.
  [[gnu::noinline]] const Array& unrounded() {
    if (sum_->elements().wide == nullptr) return *sum_;
    narrow_ = &sum_->elements();
    const ArrayPtr first = std::exchange(sum_, zero_array(sum_->layout.with(*narrow_->wide)));
    narrow_->add_to_wide(sum_->data(), first->data(), first->count());
    if (second_) narrow_->add_to_wide(sum_->data(), std::exchange(second_, nullptr)->data(), first->count());
    return *sum_;
  }

 private:
  ArrayPtr sum_;
  ArrayPtr second_;
  const Elements* narrow_ = nullptr;  // Those of the terms, while `sum_` is wider.
};

}  // namespace tessera::detail
