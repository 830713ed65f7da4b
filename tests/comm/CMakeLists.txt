# The tests that need processes of their own: whole jobs that fail, and everything under mpirun.
tessera_add_program(comm_faults faults.cpp "${CMAKE_CURRENT_BINARY_DIR}" -O0)
target_include_directories(comm_faults PRIVATE ..)
tessera_join(comm_faults)

# The remaining arguments go before the program.
function(add_fault name fault message)
  add_test(NAME ${name} COMMAND "${CMAKE_COMMAND}" "-DCOMMAND=${ARGN};$<TARGET_FILE:comm_faults>;${fault}"
                                "-DMESSAGE=${message}" -P "${CMAKE_CURRENT_SOURCE_DIR}/fault.cmake")
endfunction()

set(has_mpirun FALSE)
if(MPI_CXX_FOUND AND MPIEXEC_EXECUTABLE)
  execute_process(COMMAND "${MPIEXEC_EXECUTABLE}" --version OUTPUT_VARIABLE version ERROR_QUIET)
  string(REGEX MATCH "Open MPI|OpenRTE|HYDRA" has_mpirun "${version}")
endif()

if(NOT has_mpirun)
  message(WARNING "The tests under mpirun are left out: they need MPICH or Open MPI (Debian: libopenmpi-dev, openmpi-bin).")
else()
  # On shared memory and loopback only. Ranks outnumber cores, so a waiting one must yield.
  set(mpirun "${MPIEXEC_EXECUTABLE}" --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1
             --mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1
             --mca odls_base_sigkill_timeout 0 -n)
  if(has_mpirun STREQUAL "HYDRA")  # MPICH's launcher.
    set(mpirun "${MPIEXEC_EXECUTABLE}" -launcher fork -hosts localhost -genv UCX_TLS self,sm -n)
  endif()

  tessera_add_program(comm_resumes resumes.cpp "${CMAKE_CURRENT_BINARY_DIR}" -O0)  # For .ci/engines.
  target_link_libraries(comm_resumes PRIVATE tessera::io tessera::mpi)
  set_target_properties(comm_resumes PROPERTIES EXCLUDE_FROM_ALL ON)

  add_library(test_mpi OBJECT with_mpi.cpp)
  target_link_libraries(test_mpi PUBLIC tessera::mpi)
  target_link_libraries(comm_faults PRIVATE test_mpi)

  # Runs the cases of the file `name` on each of the remaining numbers of processes. See support/transports.hpp.
  function(add_under_mpirun name target)
    target_link_libraries(${target} PRIVATE test_mpi)
    string(REGEX REPLACE "^doubles/" "" file ${name})
    foreach(ranks IN LISTS ARGN)
      tessera_add_test(${name}/mpirun/${ranks} ${mpirun} ${ranks} $<TARGET_FILE:${target}> --no-colors --no-intro
                       "--source-file=*/${file}*.cpp")
      # Beside a test that never yields, ranks that do would take many times as long.
      set_tests_properties(${name}/mpirun/${ranks} PROPERTIES FAIL_REGULAR_EXPRESSION "assertions: +0 " RUN_SERIAL ON)
    endforeach()
  endfunction()

  add_under_mpirun(comm/collectives ${program_of_comm/collectives} 2 3 4)
  add_under_mpirun(comm/collectives_patterns ${program_of_comm/collectives_patterns} 2 3 11)
  add_under_mpirun(comm/fork ${program_of_comm/fork} 2)
  add_under_mpirun(tensor/conversion ${program_of_tensor/conversion} 2 3 4 6 8)
  add_under_mpirun(io/safetensors ${program_of_io/safetensors} 3 4)
  add_under_mpirun(io/checkpoint ${program_of_io/checkpoint} 2 3)
  add_under_mpirun(io/background ${program_of_io/background} 3)
  add_under_mpirun(data/loader ${program_of_data/loader} 3)
  add_under_mpirun(nn/strategies ${program_of_nn/strategies} 4)
  add_under_mpirun(optim/micro_batches ${program_of_optim/micro_batches} 3)
  add_under_mpirun(optim/overlap ${program_of_optim/overlap} 2 11)
  add_under_mpirun(nn/recompute ${program_of_nn/recompute} 2)
  if(doubles_comm_program)
    add_under_mpirun(doubles/cuda/comm ${doubles_comm_program} 2 3)
    add_under_mpirun(doubles/cuda/comm_steps ${doubles_steps_program} 2 4)
    add_test(NAME doubles/cuda/comm_steps/mpirun/fault
             COMMAND "${CMAKE_COMMAND}"
                     "-DCOMMAND=${mpirun};3;$<TARGET_FILE:${doubles_steps_program}>;--no-skip;--test-case=fault: a process*"
                     "-DMESSAGE=rank 2 calls all_reduce .max. .*, but rank . has gone on with the calls of its earlier steps"
                     -P "${CMAKE_CURRENT_SOURCE_DIR}/fault.cmake")
    add_test(NAME doubles/cuda/comm_steps/mpirun/returns
             COMMAND "${CMAKE_COMMAND}"
                     "-DCOMMAND=${mpirun};2;$<TARGET_FILE:${doubles_steps_program}>;--no-skip;--test-case=fault: a rank returns before*"
                     "-DMESSAGE=rank 1 returned while rank 0 has gone on .* as far as all_reduce .sum."
                     -P "${CMAKE_CURRENT_SOURCE_DIR}/fault.cmake")
  endif()

  tessera_add_program(comm_attach attach.cpp "${CMAKE_CURRENT_BINARY_DIR}" -O0)
  target_link_libraries(comm_attach PRIVATE doctest::doctest)
  add_under_mpirun(comm/attach comm_attach 3)
  target_sources(comm_attach PRIVATE messages.cpp)
  set_target_properties(comm_attach PROPERTIES ENABLE_EXPORTS ON)
  set(plain_mpirun ${mpirun})
  string(REPLACE ";ob1;" ";ob1,monitoring;--mca;pml_monitoring_enable;1;" mpirun "${mpirun}")
  if(NOT has_mpirun STREQUAL "HYDRA")  # Only Open MPI counts them.
    add_under_mpirun(comm/messages comm_attach 4 16 64)
  endif()
  set(mpirun ${plain_mpirun})
  tessera_add_test(comm/attach/alone comm_attach --no-colors --no-skip --test-case=alone*)
  set_tests_properties(comm/attach/alone PROPERTIES FAIL_REGULAR_EXPRESSION "assertions: +0 " ENVIRONMENT
                       "OMPI_MCA_pml=ob1;OMPI_MCA_btl=self;OMPI_MCA_oob_tcp_if_include=lo")
  add_test(NAME comm/attach/mpirun/throws
           COMMAND "${CMAKE_COMMAND}" "-DCOMMAND=${mpirun};3;$<TARGET_FILE:comm_attach>;--no-skip;--test-case=fault*"
                   "-DMESSAGE=rank 1 threw an exception while rank . waits .*comm::barrier"
                   -P "${CMAKE_CURRENT_SOURCE_DIR}/fault.cmake")
endif()

function(on_mpi fault message)
  if(has_mpirun)
    add_fault(comm/faults/mpirun/${fault} ${fault} "${message}" ${mpirun} 3)
  endif()
endfunction()

function(on_both fault message)
  add_fault(comm/faults/threads/${fault} ${fault} "${message}")
  on_mpi(${fault} "${message}")
endfunction()

# A dot stands for each bracket, and for a rank that may be either.
set(sum "all_reduce .sum. of float .4. in comm::all_reduce")
on_both(throws "disk full .rank 1 of 3.")
on_both(throws_beside_work "disk full .rank 1 of 3.")
on_both(out_of_memory "out of memory: .*Use a smaller batch.*rank 1 of 3")
on_both(returns "rank 1 returned while rank . waits .*for ${sum}")
on_both(exits "rank 1 called exit inside launch")
on_both(never_arrives "time-out after 1.5 s: rank . waits among ranks .0, 1, 2. for ${sum}, and rank 1 did not arrive")
on_both(other_collective "rank 0 calls ${sum}, but rank 1 calls barrier in comm::barrier")
on_both(other_reduction "rank 0 calls ${sum}, but rank 1 calls all_reduce .max. of float")
on_both(other_dtype "rank 0 calls ${sum}, but rank 1 calls all_reduce .sum. of int32_t")
on_both(other_shape "rank 0 calls ${sum}, but rank 1 calls all_reduce .sum. of float .5.")
on_both(other_async_shape "rank 0 calls ${sum}_async, but rank 1 calls all_reduce .sum. of float .5.")
on_both(other_message "rank 0 calls send of float .4. in comm::send, but rank 1 calls recv of int32_t")
on_both(other_mode "deadlock: .*rank 1 waits among ranks .0, 1, 2. for ${sum}_async")
on_both(circle_of_groups "deadlock: .*rank 2 waits among ranks .2, 0. for barrier in comm::barrier")
on_both(circle_beside_work "deadlock: .*rank 1 waits among ranks .0, 1. for recv of float")
on_both(unreceived "rank 1 returned while rank 0 waits .*for send of float .4. in comm::send")
on_both(extra_step "rank . returned while rank 0 waits .*in Sgd")
on_both(lone_evaluation "rank . returned while rank 0 waits .*from PartialSum to Broadcast in to_global")

# A large group compares hashes, and must find the same culprits.
function(on_many fault message)
  if(has_mpirun)
    add_fault(comm/faults/mpirun/10/${fault} ${fault} "${message}" ${mpirun} 10)
  endif()
endfunction()

on_many(returns "rank 1 returned while rank . waits .*for ${sum}")
on_many(never_arrives "time-out after 1.5 s: rank . waits among .* for ${sum}, and rank 1 did not arrive")
on_many(other_async_shape "rank 0 calls ${sum}_async, but rank 1 calls all_reduce .sum. of float .5.")
on_many(other_group "rank 0 calls ${sum}, but rank 1 calls barrier in comm::barrier")
on_many(other_mode "deadlock: .*rank 1 waits among .* for ${sum}_async")

# Threads die with their process, so only mpirun lives to name the rank.
add_fault(comm/faults/threads/killed killed "killed")
on_mpi(killed "rank 1 .*exited on signal 9|Killed .signal 9.")
on_mpi(exits_between_launches "rank 1 exited while rank . waits .*for barrier in launch")
on_mpi(never_launches "time-out after 1 s: some process has not reached MPI_Init")
on_mpi(asks_for_threads "each would run a copy of the whole job. To make each a rank, leave .ranks out")
on_mpi(other_seed "seed is 0 on rank 0 and 7 on rank 1")
