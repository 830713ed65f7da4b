#pragma once

// The `Cpu` device with all its tuned kernels. An op's header names only the family of kernels that it calls.

#include <tessera/device/cpu/attention.hpp>
#include <tessera/device/cpu/batch_norm.hpp>
#include <tessera/device/cpu/convolution.hpp>
#include <tessera/device/cpu/fusion.hpp>
#include <tessera/device/cpu/gemm.hpp>
#include <tessera/device/cpu/group_norm.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/pooling.hpp>
#include <tessera/device/cpu/random.hpp>
#include <tessera/device/cpu/roi_align.hpp>
#include <tessera/device/cpu/row_norm.hpp>
#include <tessera/device/cpu/streaming.hpp>
#include <tessera/device/cpu/truncated_normal.hpp>
