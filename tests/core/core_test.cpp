#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <random>
#include <string>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>

namespace tessera::test::core_core {

using namespace detail;

static_assert(Shape<3>{2, 3U, std::size_t{4}}.numel() == 24 && Shape<0>{}.numel() == 1 && Shape<2>{5, 7}[-1] == 7);
static_assert(!std::constructible_from<Shape<2>, int> && !std::constructible_from<Shape<2>, int, double>);
static_assert(dense_strides({2, 3, 4, 5}, order_of<Contiguous<4>>) == Dims{60, 20, 5, 1});
static_assert(dense_strides({2, 3, 4, 5}, order_of<ChannelsLast<4>>) == Dims{60, 1, 15, 3});
static_assert(order_of<ChannelsLast<5>> == Dims{0, 2, 3, 4, 1});
static_assert(balanced_part({0, 10}, 4, 1) == Range{3, 6} && balanced_part({0, 10}, 4, 2) == Range{6, 8});
static_assert(balanced_part({0, 3}, 4, 3).size() == 0);

template <class T>
T from_bits(unsigned bits) {
  return std::bit_cast<T>(static_cast<std::uint16_t>(bits));
}

template <class T>
unsigned bits_of(float value) {
  return std::bit_cast<std::uint16_t>(T(value));
}

TEST_CASE_TEMPLATE("16-bit floats keep their own values and round to nearest, ties to even", T, Half, BFloat16) {
  const unsigned infinity = bits_of<T>(std::numeric_limits<float>::infinity());
  int wrong = 0;
  for (unsigned bits = 0; bits + 1 < infinity; ++bits) {
    const float low = from_bits<T>(bits);
    const float high = from_bits<T>(bits + 1);
    const float middle = low + (high - low) / 2;
    const bool right = low < high && bits_of<T>(low) == bits && bits_of<T>(-low) == (bits | 0x8000U) &&
                       bits_of<T>(middle) == bits + bits % 2 && bits_of<T>(std::nextafter(middle, low)) == bits &&
                       bits_of<T>(std::nextafter(middle, high)) == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(std::isinf(static_cast<float>(from_bits<T>(infinity))));
  CHECK(std::isnan(static_cast<float>(T(std::numeric_limits<float>::quiet_NaN()))));
}

TEST_CASE("16-bit floats have the standard encodings") {
  CHECK(bits_of<Half>(1) == 0x3c00);
  CHECK(bits_of<Half>(0x1p-24F) == 1);
  CHECK(bits_of<Half>(65519) == 0x7bff);
  CHECK(bits_of<Half>(65520) == 0x7c00);
  CHECK(bits_of<BFloat16>(-2) == 0xc000);
}

TEST_CASE("Philox4x32-10 gives the known answers of its authors") {
  constexpr std::uint64_t ones = ~std::uint64_t{0};
  CHECK(philox({0, 0}, 0).low == 0xe169c58d6627e8d5);
  CHECK(philox({0, 0}, 0).high == 0x9b00dbd8bc57ac4c);
  CHECK(philox({ones, ones}, ones).low == 0x41c83b0e408f276d);
  CHECK(philox({ones, ones}, ones).high == 0x6d5451fda20bc7c6);
}

TEST_CASE("an error is made of its parts") {
  CHECK_THROWS_WITH_AS(require(false, "op: ", Shape<2>{1, 2}, " ", 0.5, " ", 7U), "op: [1, 2] 0.5 7", Error);
  CHECK_THROWS_WITH_AS(check_shape("op", {2, -1}), doctest::Contains("op: negative extent in shape [2, -1]. Check"),
                       Error);
  CHECK_THROWS_WITH_AS(check_shape("op", {1LL << 32, 1LL << 32}), doctest::Contains("too many elements"), Error);
  CHECK_THROWS_WITH_AS((void)Shape<2>(1LL << 32, 1LL << 32).numel(), doctest::Contains("too many elements"), Error);
  CHECK(text(-1, " ", ~0ULL, " ", true, " ", list_text(Dims{})) == "-1 18446744073709551615 1 []");
}

template <class Make>
void check_list_against_vector(const Make& make) {
  std::mt19937 random(1);
  List<decltype(make(0))> list;
  std::vector<decltype(make(0))> want;
  for (int step = 0; step < 300; ++step) {
    const std::size_t index = random() % (want.size() + 1);
    const auto place = want.begin() + static_cast<std::ptrdiff_t>(index);
    if (random() % 3 == 0 && index < want.size()) {
      list.erase(index);
      want.erase(place);
    } else {
      CHECK(list.insert(index, make(step)) == make(step));
      want.insert(place, make(step));
    }
    REQUIRE(std::equal(list.begin(), list.end(), want.begin(), want.end()));
  }
  auto copy = list;
  CHECK((copy == list));
  CHECK(copy.push_back(copy[0]) == want[0]);
  CHECK((copy != list));
  copy = std::move(list);
  CHECK(std::equal(copy.begin(), copy.end(), want.begin(), want.end()));
}

TEST_CASE("a list behaves as a vector does") {
  check_list_against_vector([](int i) { return i; });
  check_list_against_vector([](int i) { return text("too long to be kept inside a string: ", i); });

  const List<int> sorted{1, 3, 3, 7};
  for (int bound = 0; bound < 9; ++bound)
    CHECK(sorted.partition_point([&](int each) { return each < bound; }) ==
          std::lower_bound(sorted.begin(), sorted.end(), bound) - sorted.begin());

  struct alignas(256) Aligned {
    int value;
  };
  const List<Aligned> aligned(3);
  CHECK(reinterpret_cast<std::uintptr_t>(aligned.data()) % 256 == 0);
  CHECK(aligned.back().value == 0);
  CHECK_THROWS_AS(List<double>(std::size_t{1} << 62U), std::bad_alloc);
}

TEST_CASE("the last handle destroys a shared object") {
  const auto inner = Shared<int>::make(7);
  auto outer = Shared<Shared<int>>::make(inner);
  auto copy = outer;
  CHECK((copy == outer));
  CHECK(outer.use_count() == 2);
  outer = nullptr;
  CHECK(outer.get() == nullptr);
  CHECK(**copy == 7);
  CHECK(inner.use_count() == 2);
  copy = nullptr;
  CHECK(inner.use_count() == 1);
}

}  // namespace tessera::test::core_core
