#pragma once

/// Marks a variable, or a function with a static one, that a process has only once, however many shared libraries
/// include our headers and whatever symbols they hide. The tag keeps releases apart, since their state differs, and the
/// CMake target exports every tagged symbol from a program, for the libraries that it opens later.
#define TESSERA_PROCESS_WIDE [[gnu::visibility("default"), gnu::abi_tag("tessera_0_2")]]

/// Marks a class that libraries must agree on: an exception, or a `T` whose `current<T>()` they share. A template's
/// symbols are hidden if one of its arguments is.
#define TESSERA_VISIBLE [[gnu::visibility("default")]]
