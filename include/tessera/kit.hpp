#pragma once

// What an op of your own is built from: `apply`, shards, kernels, and all of `tessera::kit`. See docs/extending.md.

#include <tessera/op/broadcast.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/op/function.hpp>
#include <tessera/op/gemm.hpp>
#include <tessera/op/halo.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/elementwise.hpp>
#include <tessera/tensor/op.hpp>
