#pragma once

/// Marks a variable, or a function with a static one, that a process has only once, however many shared libraries
/// include our headers and whatever symbols they hide. The tag keeps releases apart, since their state differs, and the
/// CMake target exports every tagged symbol from a program, for the libraries that it opens later.
#define TESSERA_PROCESS_WIDE [[gnu::visibility("default"), gnu::abi_tag("tessera_0_2")]]
