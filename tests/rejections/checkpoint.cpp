#include <tessera/io/checkpoint.hpp>

using namespace tessera;

int step = 0;
const io::Checkpoint counted{{"step", step}};

#if CASE == 1  // expect: A checkpoint refers to variables that it can restore.
const io::Checkpoint temporary{{"step", step + 1}};
#endif
