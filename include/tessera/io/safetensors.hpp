#pragma once

// Weights to and from safetensors files. Link `tessera::io`. For a whole run, see <tessera/io/checkpoint.hpp>.

#include <tessera/io/load.hpp>
#include <tessera/io/reader.hpp>
#include <tessera/io/save.hpp>
