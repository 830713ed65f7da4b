// Linked into every program that uses tessera::data, where libwebp is installed.
#include <tessera/data/webp.hpp>
