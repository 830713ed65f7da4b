#pragma once

#include <tessera/device/cuda/selection/rows.hpp>
#include <tessera/device/cuda/selection/sort.hpp>
