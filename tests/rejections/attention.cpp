#include <cstdint>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/ops/attention.hpp>

using namespace tessera;

template <int Axes, class T>
using Whole = Tensor<Cpu, T, Contiguous<Axes>, Broadcast>;

void fitting(const Whole<3, float>& x, const Whole<2, float>& terms, const Whole<1, std::int64_t>& lengths) {
  multi_head_attention(x, 1, {}, {.bias = terms, .key_lengths = lengths});
}

#if CASE == 1  // expect: Attention's mask is bool, its bias has the query's dtype
void float_mask(const Whole<3, float>& x, const Whole<2, float>& terms) {
  multi_head_attention(x, 1, {}, {.mask = terms});
}
#endif

#if CASE == 2  // expect: documents have 2, and key_lengths and query_offsets have 1
void lengths_for_documents(const Whole<3, float>& x, const Whole<1, std::int64_t>& lengths) {
  multi_head_attention(x, 1, {}, {.documents = lengths});
}
#endif
