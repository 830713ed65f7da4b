#include <tessera/mpi.hpp>

// Without mpirun there is one rank, and MPI is never started.
int main() {
  tessera::launch([](tessera::World& world) { tessera::require(world.size() == 1, world.size(), " ranks"); });
  int started = 1;
  MPI_Initialized(&started);
  return started;
}
