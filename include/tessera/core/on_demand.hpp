#pragma once

namespace tessera::detail {

/// Write `template <class = OnDemand>` before a function that few programs call and that needs many templates. Those
/// that an ordinary inline function uses are instantiated in every file that includes it, whether it is called or not.
struct OnDemand;

}  // namespace tessera::detail
