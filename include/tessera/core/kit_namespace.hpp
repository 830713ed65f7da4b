#pragma once

namespace tessera {

/// What ops and models are built from, ours and yours. The names are short and common, so they stay out of `tessera`,
/// where they would clash with those of a program that says `using namespace tessera`.
namespace kit {}

namespace detail {
using namespace kit;  // NOLINT(google-build-using-namespace): the library is the kit's first user.
}

}  // namespace tessera
