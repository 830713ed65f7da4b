// Linked into the tests that also run under mpirun.
#include <tessera/mpi.hpp>
