// Cases that the harness must not pass.

#if CASE == 1  // expect: This compiles.
static_assert(true, "This compiles.");
#endif

#if CASE == 2  // expect: This comes second.
static_assert(false, "This comes first.");
static_assert(false, "This comes second.");
#endif

#if CASE == 3  // expect: This is only quoted.
static_assert(undeclared, "This is only quoted.");
#endif

#if CASE == 4
static_assert(false, "Nothing is expected.");
#endif

#if CASE == 5  // expect: This has a long tail.
static_assert(false, "This has a long tail.");
template <int N>
struct Tail : Tail<N - 1> {
  static_assert(N < 0, "A follow-on error.");
};
template <>
struct Tail<0> {};
Tail<10> tail;
#endif
