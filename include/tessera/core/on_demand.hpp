#pragma once

namespace tessera::detail {

/// Write `template <class = OnDemand>` before a function that few programs call and that needs many templates. Those
/// that an ordinary inline function uses are instantiated in every file that includes it, whether it is called or not.
/// Not for public functions: under clang, users could no longer take their addresses.
struct OnDemand;

}  // namespace tessera::detail
