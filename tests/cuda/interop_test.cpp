// Cuda tensors to and from the Cpu, Thrust and DLPack.

#include <doctest/doctest.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/cuda.hpp>
#include <tessera/thrust.hpp>

#include "cuda/ranks.hpp"

namespace tessera::test::cuda_interop {

using cuda_ranks::Floats, cuda_ranks::On, cuda_ranks::Vector, cuda_ranks::message_of, cuda_ranks::numbers;
using doctest::Contains;

TEST_CASE("to_device keeps layout and gradients, and has read its operand when it returns") {
  on_ranks(2, [](World& world) {
    const Floats values = numbers(0, 18);
    auto host = from_values<On<Cpu, ChannelsLast<3>, Split<0>>>(world.placement(), {3, 2, 3}, values);
    host.set_requires_grad(true);
    const On<Cuda, ChannelsLast<3>, Split<0>> device = to_device<Cuda>(host);
    CHECK(variable_of(to_device<Cuda>(device)) == variable_of(device));
    auto alias = detach(host);
    fill_(alias, 0);
    const auto back = to_device<Cpu>(to_global<Broadcast>(device));
    CHECK(to_vector(back) == values);
    backward(back, detach(back));
    CHECK(to_vector(to_global<Broadcast>(host.grad())) == values);
  });
}

TEST_CASE("thrust vectors are copied in logical order, or shared by from_blob") {
  on_ranks(1, [](World&) {
    const Floats values = numbers(1, 12);
    // [thrust]
    using Image = Tensor<Cuda, float, ChannelsLast<3>, Local>;
    thrust::device_vector<float> pixels = to_device_vector(from_values<Image>({2, 3, 2}, values));
    const auto copy = from_device_vector<Image>({2, 3, 2}, pixels);
    auto shared = from_blob<Tensor<Cuda, float, Contiguous<1>, Local>>(thrust::raw_pointer_cast(pixels.data()), {12});
    // [thrust]
    CHECK(to_vector(shared) == values);
    auto tail = from_blob<Vector>(thrust::raw_pointer_cast(pixels.data()) + 1, {11});  // Not aligned for wide accesses.
    fill_(tail, 9);
    CHECK(std::ranges::count(to_vector(shared), 9) == 11);
    CHECK(to_vector(copy) == values);
    CHECK(to_device_vector(zeros<Vector>({0})).size() == std::size_t{0});
    CHECK(message_of([&] { (void)from_device_vector<Vector>({5}, pixels); }) == Contains("12 values for shape [5]"));
    Floats host(3);
    CHECK(message_of([&] { (void)from_blob<Vector>(host.data(), {3}); }) == Contains("this is host memory"));
  });
}

/// As in <dlpack.h> 1.0.
struct DLManagedTensorVersioned {
  struct {
    std::uint32_t major, minor;
  } version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  std::uint64_t flags;
  struct {
    void* data;
    struct {
      std::int32_t device_type, device_id;
    } device;
    std::int32_t ndim;
    struct {
      std::uint8_t code, bits;
      std::uint16_t lanes;
    } dtype;
    std::int64_t* shape;
    std::int64_t* strides;
    std::uint64_t byte_offset;
  } dl_tensor;
};

template <class D>
void check_dlpack() {
  using Matrix = On<D, Contiguous<2>>;
  using Managed = DLManagedTensorVersioned;
  const auto x = from_values<Matrix>({2, 3}, {0, 1, 2, 3, 4, 5});
  const auto owners = [&] { return detail::array_of(x).storage.use_count(); };
  const auto lent = [&](detail::FunctionRef<void(Managed&)> change) {
    auto* managed = to_dlpack<Managed>(x);
    change(*managed);
    return managed;
  };
  const auto shares = [&](const Matrix& y) { return detail::array_of(y).data() == detail::array_of(x).data(); };
  {
    // [dlpack]
    auto* managed = to_dlpack<DLManagedTensorVersioned>(x);  // Whoever takes it calls its deleter.
    const auto same_memory = from_dlpack<Matrix>(managed);
    // [dlpack]
    CHECK((shares(same_memory) && owners() == 2 && same_memory.shape() == x.shape()));
    CHECK(managed->dl_tensor.device.device_type == (std::same_as<D, Cpu> ? 1 : 2));
  }
  CHECK(!shares(from_dlpack<Matrix>(to_dlpack<Managed>(x, {.copy = true}))));
  CHECK(!shares(from_dlpack<Matrix>(to_dlpack<Managed>(x), {.copy = true})));
  CHECK(!shares(from_dlpack<Matrix>(lent([](Managed& m) { m.flags = 1; }))));
  CHECK(shares(from_dlpack<Matrix>(lent([](Managed& m) { m.dl_tensor.strides = nullptr; }))));
  CHECK(from_dlpack<Matrix>(to_dlpack<Managed>(zeros<Matrix>({0, 3}))).shape() == Shape<2>{0, 3});

  const auto window = [&](const Matrix& of, std::uint64_t offset, std::int64_t down, std::int64_t across) {
    auto* managed = to_dlpack<Managed>(of);
    auto& tensor = managed->dl_tensor;
    tensor.byte_offset = offset;
    tensor.shape[1] = 2;
    tensor.strides[0] = down;
    tensor.strides[1] = across;
    return to_vector(from_dlpack<Matrix>(managed));
  };
  CHECK(window(x, 8, 2, 1) == Floats{2, 3, 4, 5});
  CHECK(window(x, 4, 1, 3) == Floats{1, 4, 2, 5});
  CHECK(window(x, 20, -3, -1) == Floats{5, 4, 2, 1});
  CHECK(window(x, 4, 0, 1) == Floats{1, 2, 1, 2});
  Floats shifted(6);
  const Floats four{1, 2, 3, 4};
  std::memcpy(reinterpret_cast<char*>(shifted.data()) + 2, four.data(), 16);
  const auto unaligned = to_device<D>(from_blob<On<Cpu, Contiguous<2>>>(shifted.data(), {2, 3}));
  CHECK(window(unaligned, 10, -2, 1) == Floats{3, 4, 1, 2});

  const auto refusal = [&](detail::FunctionRef<void(Managed&)> change) {
    return message_of([&] { (void)from_dlpack<Matrix>(lent(change), {.copy = false}); });
  };
  CHECK(refusal([](Managed& m) { m.version.major = 2; }) == Contains("DLPack 2"));
  CHECK(refusal([](Managed& m) { m.flags = 1; }) == Contains("read-only"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.strides[0] = 1; }) == Contains("strides are [1, 1], not [3, 1]"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.device.device_type ^= 3; }) ==
        Contains("Ask for a tensor on its own device"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.dtype.code = 0; }) == Contains("which is not float"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.ndim = 1; }) == Contains("1 axes, not 2"));
  CHECK(refusal([](Managed& m) { m.dl_tensor.shape[0] = -1; }) == Contains("[-1, 3]"));
  CHECK(owners() == 1);
}

TEST_CASE("DLPack shares what it can, copies the rest, and ends every loan") {
  DLManagedTensorVersioned* survivor = nullptr;
  on_ranks(1, [&](World&) {
    check_dlpack<Cpu>();
    check_dlpack<Cuda>();

    // The other library reads on its own stream, and the pool then hands the memory out again.
    const detail::Stream theirs;
    const auto copy = zeros<Vector>({4});
    Cuda::synchronize();
    auto* managed = to_dlpack<DLManagedTensorVersioned>(full<Vector>({4}, 3), {.stream = theirs.get()});
    CHECK(cudaMemcpyAsync(detail::array_of(copy).data(), managed->dl_tensor.data, 16, cudaMemcpyDeviceToDevice,
                          theirs.get()) == cudaSuccess);
    managed->deleter(managed);
    survivor = to_dlpack<DLManagedTensorVersioned>(full<Vector>({4}, 8));
    CHECK(to_vector(copy) == Floats(4, 3));
  });
  Floats values(4);
  CHECK(cudaMemcpy(values.data(), survivor->dl_tensor.data, 16, cudaMemcpyDeviceToHost) == cudaSuccess);
  CHECK(values == Floats(4, 8));
  survivor->deleter(survivor);
}

}  // namespace tessera::test::cuda_interop
