#pragma once

// Stands in front of Thrust's header of this name, whose vectors would lie in host memory under the host system. Like
// the real one, this vector works on the default stream and waits for it.

#include <cuda_runtime_api.h>
#include <thrust/device_ptr.h>

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <new>
#include <vector>

THRUST_NAMESPACE_BEGIN

template <class T>
class device_vector {  // NOLINT(readability-identifier-naming)
 public:
  device_vector(const std::vector<T>& values) : size_(values.size()) {
    void* memory = nullptr;
    if (cudaMalloc(&memory, size_ * sizeof(T)) != cudaSuccess) throw std::bad_alloc();
    data_.reset(static_cast<T*>(memory));
    cudaMemcpy(memory, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice);
    cudaStreamSynchronize(nullptr);
  }
  device_vector(std::initializer_list<T> values) : device_vector(std::vector<T>(values)) {}
  explicit device_vector(std::size_t size = 0, const T& value = {}) : device_vector(std::vector<T>(size, value)) {}

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  device_ptr<T> data() { return device_ptr<T>(data_.get()); }
  device_ptr<const T> data() const { return device_ptr<const T>(data_.get()); }

  T operator[](std::size_t i) const {
    T value;
    cudaMemcpy(&value, data_.get() + i, sizeof(T), cudaMemcpyDeviceToHost);
    return value;
  }

 private:
  struct Free {
    void operator()(T* memory) const { cudaFree(memory); }
  };

  std::unique_ptr<T, Free> data_;
  std::size_t size_;
};

THRUST_NAMESPACE_END
